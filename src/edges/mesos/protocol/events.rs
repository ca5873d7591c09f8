//! Decodes the events of a subscription into the engine's inputs.

use super::resources::{decode_custom_piece, decode_piece};
use super::volumes::{decode_volume, persistence};
use super::wire::status::{Reason, State};
use super::{attributes, checks, wire};
use gpujob_core::engine_io::{Cause, Input, MesosState, Update};
use gpujob_core::model::hidden::Hidden;
use gpujob_core::model::ids::{TaskAddress, host_and_port};
use gpujob_core::model::offer::{Maintenance, Offer};
use gpujob_core::model::report::{MAX_REPORT_BYTES, Report};
use gpujob_core::model::time::{Moment, Uptime};
use gpujob_core::model::upload_address;

/// The message in a reconciliation answer if the master knows the task. The reason code is the same for unknown tasks.
const KNOWN_TASK: &str = "Latest task state";
/// A larger message is ignored unparsed, since a step can send any number of messages.
const MAX_SAMPLE_BYTES: usize = 4 << 10;

/// Returns `None` for an event that the engine has no use for, such as a heartbeat.
pub fn decode(event: wire::Event) -> Option<Input> {
    if let Some(offers) = event.offers {
        return Some(Input::Offers(offers.offers.into_iter().map(decode_offer).collect()));
    }
    if let Some(rescind) = event.rescind {
        return Some(Input::Rescinded { offer_id: rescind.offer_id.value.into() });
    }
    if let Some(message) = event.message {
        return decode_sample(message);
    }
    event.update.map(|update| Input::Update(decode_update(update.status)))
}

fn decode_offer(offer: wire::Offer) -> Offer {
    let address = offer.url.map(|url| url.address).unwrap_or_default();
    let ip = address.ip.as_ref().and_then(|ip| ip.parse().ok());
    let host_or_ip = address.hostname.or(address.ip).unwrap_or_default();
    let maintenance = offer.maintenance.map(|window| Maintenance {
        start: from_nanoseconds(window.start.count),
        end: window.duration.map(|length| from_nanoseconds(window.start.count.saturating_add(length.count))),
    });
    Offer {
        ids: vec![offer.id.value.into()],
        agent_id: offer.agent_id.value.into(),
        role: offer.allocation.and_then(|allocation| allocation.role).unwrap_or_default(),
        address: host_and_port(&host_or_ip, address.port),
        ip,
        attributes: attributes::decode(&offer.attributes, &offer.hostname),
        host: offer.hostname,
        received: Uptime::default(),
        maintenance,
        custom_pieces: offer.resources.iter().filter_map(decode_custom_piece).collect(),
        pieces: offer.resources.iter().filter_map(decode_piece).collect(),
        volumes: offer.resources.iter().filter_map(decode_volume).collect(),
    }
}

fn from_nanoseconds(nanoseconds: i64) -> Moment {
    Moment(nanoseconds / 1_000_000)
}

/// An executor has the id of its task.
fn decode_sample(message: wire::event::FromExecutor) -> Option<Input> {
    if message.data.len() > MAX_SAMPLE_BYTES {
        return None;
    }
    let sample = serde_json::from_slice(&message.data).ok()?;
    let task = TaskAddress { task_id: message.executor_id.value.into(), agent_id: message.agent_id.value.into() };
    Some(Input::Sampled { task, sample })
}

/// A report that is too large or does not parse counts as absent.
fn decode_report(data: &[u8]) -> Option<Hidden<Box<Report>>> {
    if data.len() > MAX_REPORT_BYTES {
        return None;
    }
    serde_json::from_slice(data).ok().map(Hidden)
}

fn decode_update(status: wire::Status) -> Update {
    // Mesos quotes the path of a mount that has failed, and that can be an upload's address.
    let message = upload_address::masked_text(status.message());
    Update {
        state: decode_state(status.state),
        cause: decode_cause(&status, &message),
        health: checks::decode_health(&status),
        report: decode_report(status.data()),
        task: TaskAddress {
            task_id: status.task_id.value.into(),
            agent_id: status.agent_id.unwrap_or_default().value.into(),
        },
        message: Hidden(message),
        at: status.timestamp.map(|seconds| Moment((seconds * 1000.0) as i64)),
        uuid: status.uuid,
    }
}

fn decode_state(state: i32) -> MesosState {
    match State::try_from(state) {
        Ok(State::Staging | State::Starting) => MesosState::Starting,
        Ok(State::Running | State::Killing) => MesosState::Running,
        Ok(State::Finished) => MesosState::Finished,
        Ok(State::Failed) => MesosState::Failed,
        Ok(State::Killed) => MesosState::Killed,
        Ok(State::Error) => MesosState::Error,
        Ok(State::Dropped) => MesosState::Dropped,
        Ok(State::Lost) => MesosState::Lost,
        Ok(State::Gone) => MesosState::Gone,
        Ok(State::GoneByOperator) => MesosState::GoneByOperator,
        // An unknown state counts as unreachable, because the task may still be running.
        Ok(State::Unreachable | State::Unknown) | Err(_) => MesosState::Unreachable,
    }
}

fn decode_cause(status: &wire::Status, message: &str) -> Cause {
    let Some(reason) = status.reason else { return Cause::Command };
    match Reason::try_from(reason) {
        Ok(Reason::Reconciliation) if message.contains(KNOWN_TASK) => Cause::Echo,
        Ok(Reason::Reconciliation) => Cause::NotKnown,
        Ok(Reason::AgentReregistered) => Cause::Echo,
        Ok(Reason::InvalidOffers) => Cause::InvalidOffers,
        Ok(Reason::MemoryLimit) => Cause::Memory,
        Ok(Reason::DiskLimit) if exceeded_a_volume(status) => Cause::WorkspaceDisk,
        Ok(Reason::DiskLimit) => Cause::Disk,
        Ok(Reason::ContainerLaunchFailed) => Cause::LaunchFailed,
        Ok(Reason::ExecutorRegistrationTimeout) => Cause::RegistrationTimeout,
        Ok(Reason::ExecutorTerminated) => Cause::ExecutorTerminated,
        Ok(Reason::AgentDraining) => Cause::Draining,
        Ok(Reason::TaskUnauthorized) => Cause::Unauthorized,
        Err(_) => Cause::Other,
    }
}

fn exceeded_a_volume(status: &wire::Status) -> bool {
    let Some(limitation) = &status.limitation else { return false };
    limitation.resources.iter().any(|resource| persistence(resource).is_some())
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;

    #[test]
    fn unknown_states_reasons_fields_and_invalid_text_decode() {
        let status = wire::Status { state: 99, reason: Some(98), message: Some(vec![0xff]), ..Default::default() };
        let mut bytes =
            wire::Event { update: Some(wire::event::Update { status }), ..Default::default() }.encode_to_vec();
        bytes.extend([0xf8, 0x06, 0x01]);
        let Some(Input::Update(update)) = decode(wire::Event::decode(&bytes[..]).unwrap()) else { panic!("no update") };
        assert_eq!((update.state.is_terminal(), update.cause), (false, Cause::Other));
    }

    #[test]
    fn a_report_is_absent_unless_it_parses_and_is_small_enough_and_is_never_printed() {
        let report =
            |tail: &str| format!(r#"{{"ending": {{"Exited": {{"code": 3}}}}, "new": 1, "log_tail": "{tail}"}}"#);
        for (data, is_present) in [
            (report("hunter2"), true),
            (report(&"x".repeat(MAX_REPORT_BYTES)), false),
            (report("hunter2").replace('3', "300"), false),
            ("[".repeat(100_000), false),
            (String::new(), false),
        ] {
            let update = decode_update(wire::Status { data: Some(data.into()), ..Default::default() });
            assert_eq!(update.report.is_some(), is_present);
            assert!(!format!("{update:?}").contains("hunter2"));
        }
    }

    #[test]
    fn a_message_is_a_sample_only_if_it_parses_and_is_small() {
        let sample = r#"{"silent_millis": 7}"#;
        let padded = format!("{sample}{}", " ".repeat(MAX_SAMPLE_BYTES));
        for (data, is_sample) in [(sample, true), (&padded, false), (r#"{"silent_millis": -1}"#, false), ("", false)] {
            let message = wire::event::FromExecutor { data: data.into(), ..Default::default() };
            let input = decode(wire::Event { message: Some(message), ..Default::default() });
            assert_eq!(matches!(input, Some(Input::Sampled { sample, .. }) if sample.silent_millis == 7), is_sample);
        }
    }
}
