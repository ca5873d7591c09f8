//! Reads Secrets, ConfigMaps, uploads and images' digests for the jobs. Requests for the same object share one read,
//! and one copy of its contents.

mod awaited;

use std::collections::BTreeMap;
use std::sync::Arc;

use self::awaited::Awaited;
use super::interface::{ReadAnswer, ReadRequest, ReadTicket, Sighting, Wanted};
use gpujob_core::engine_io::{Effect, ReadPurpose, ReferenceRead};
use gpujob_core::model::references::{Contents, MAX_REFERENCED_BYTES, ReferenceName, References};
use gpujob_core::model::time::{Alarm, Uptime};

#[derive(Default)]
pub struct ReferenceReads {
    requests: BTreeMap<ReadTicket, Progress>,
    /// Each read with the requests that it will answer.
    in_flight: BTreeMap<ReferenceRead, Vec<ReadTicket>>,
    /// Requests that came while their read was in flight. That read may be out of date, so they wait for the next.
    following: BTreeMap<ReferenceRead, Vec<ReadTicket>>,
    /// The reads that the next turn starts.
    ready: BTreeMap<ReferenceRead, Vec<ReadTicket>>,
    awaited: Awaited,
}

struct Progress {
    found: References,
    bytes: usize,
    unread: usize,
}

impl ReferenceReads {
    pub fn request(&mut self, request: ReadRequest, now: Uptime) {
        let ReadRequest { ticket, namespace, wanted } = request;
        match wanted {
            Wanted::Change { name, from } => self.awaited.add((namespace, name), from, ticket, now),
            Wanted::Contents { names, purpose } => {
                self.requests
                    .insert(ticket.clone(), Progress { found: References::new(), bytes: 0, unread: names.len() });
                for name in names {
                    let read = ReferenceRead { namespace: namespace.clone(), name, purpose };
                    let queue = if self.in_flight.contains_key(&read) { &mut self.following } else { &mut self.ready };
                    queue.entry(read).or_default().push(ticket.clone());
                }
            }
        }
    }

    /// `is_open` asks a job whether it still waits for the answer to a request.
    pub fn start_reads(&mut self, is_open: impl Fn(&ReadTicket) -> bool, effects: &mut Vec<Effect>, alarm: &mut Alarm) {
        for (namespace, name) in self.awaited.take_due(is_open, alarm) {
            let read = ReferenceRead { namespace, name, purpose: ReadPurpose::Poll };
            if !self.in_flight.contains_key(&read) {
                self.ready.insert(read, Vec::new());
            }
        }
        for (read, tickets) in std::mem::take(&mut self.ready) {
            effects.push(Effect::ReadReference(read.clone()));
            self.in_flight.insert(read, tickets);
        }
    }

    /// Returns the answers that are now complete.
    pub fn read_ended(
        &mut self,
        read: ReferenceRead,
        result: Result<Option<Contents>, String>,
    ) -> Vec<(ReadTicket, ReadAnswer)> {
        let Some(tickets) = self.in_flight.remove(&read) else { return Vec::new() };
        if let Some(following) = self.following.remove(&read) {
            self.ready.insert(read.clone(), following);
        }
        let (sighting, bytes) = match &result {
            Ok(Some(contents)) => (Sighting::Version(contents.version.clone()), contents.bytes()),
            Ok(None) => (Sighting::Absent, 0),
            Err(why) => (Sighting::Unreadable(why.clone()), 0),
        };
        let result = result.map(|contents| contents.map(Arc::new));
        let mut answers = Vec::new();
        for ticket in tickets {
            if let Some(answer) = self.add_to_request(&ticket, &read.name, &result, bytes) {
                answers.push((ticket, answer));
            }
        }
        let woken = self.awaited.take_changed(&(read.namespace, read.name), &sighting);
        answers.extend(woken.into_iter().map(|ticket| (ticket, ReadAnswer::Changed)));
        answers
    }

    fn add_to_request(
        &mut self,
        ticket: &ReadTicket,
        name: &ReferenceName,
        result: &Result<Option<Arc<Contents>>, String>,
        bytes: usize,
    ) -> Option<ReadAnswer> {
        let mut progress = self.requests.remove(ticket)?;
        progress.unread -= 1;
        progress.bytes += bytes;
        match result {
            Err(why) => return Some(ReadAnswer::Unreadable { name: name.clone(), why: why.clone() }),
            Ok(_) if progress.bytes > MAX_REFERENCED_BYTES => return Some(ReadAnswer::TooLarge),
            Ok(Some(contents)) => progress.found.extend([(name.clone(), contents.clone())]),
            Ok(None) => {}
        }
        if progress.unread == 0 {
            return Some(ReadAnswer::Contents(progress.found));
        }
        self.requests.insert(ticket.clone(), progress);
        None
    }
}
