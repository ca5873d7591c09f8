//! Tells the user when a job cannot go on, because its status cannot be read or cannot be written.

use super::writer::{Snapshot, StatusWriter};
use crate::jobs::context::Context;
use gpujob_core::api::JobStatus;
use gpujob_core::engine_io::{Effect, Notice};
use gpujob_core::model::ids::JobRef;
use gpujob_core::model::objects::JobObject;
use gpujob_core::model::text;

const INCOMPLETE: &str = "status has fewer records than status.records counts, which an outdated CRD may be hiding";

/// Why a stored status cannot be used.
pub struct Damage {
    problem: String,
    /// An outdated CRD is hiding fields, and any write would erase them.
    has_hidden_fields: bool,
}

/// If the stored status is damaged, the snapshot has a blank status.
pub fn snapshot_of(object: JobObject) -> (Snapshot, Option<Damage>) {
    let mut snapshot =
        Snapshot { version: object.version, finalizers: object.finalizers, status: JobStatus::default() };
    let damage = match object.status {
        Err(problem) => Some(Damage { problem, has_hidden_fields: false }),
        Ok(status) if status.records != status.count_records() => {
            Some(Damage { problem: INCOMPLETE.into(), has_hidden_fields: true })
        }
        Ok(status) => {
            snapshot.status = status;
            None
        }
    };
    (snapshot, damage)
}

pub fn report_damage(job: &JobRef, damage: &Damage, context: &mut Context) {
    let message = format!("{}; nothing is done for this job until that is mended", damage.problem);
    report(job, &message, !damage.has_hidden_fields, context);
}

/// Tells the writer that the API server has refused its write, and reports the first refusal in a row.
pub fn write_refused(job: &JobRef, writer: &mut StatusWriter, why: &str, context: &mut Context) {
    if writer.is_writing_status() {
        if !writer.is_failing() {
            let cause = context.readiness.crd_problem().map_or(why, String::as_str);
            let message = format!("nothing is launched, because status cannot be stored: {cause}");
            report(job, &message, !writer.stored().holds_something(), context);
        }
        writer.status_refused(context.now.uptime);
    } else if writer.finalizer_refused(context.now.uptime) {
        report(job, &format!("the finalizer cannot be changed: {why}"), false, context);
    }
}

/// The message always becomes an Event. It goes into status only where that is safe, since any write under an outdated
/// CRD erases the fields that the CRD lacks.
fn report(job: &JobRef, message: &str, also_in_status: bool, context: &mut Context) {
    let message = text::line(message);
    if also_in_status {
        context.effects.push(Effect::Explain { job: job.clone(), message: message.clone() });
    }
    let notice = Notice { warning: true, reason: "Obstructed".into(), message };
    context.effects.push(Effect::Notify { job: job.clone(), notice });
}
