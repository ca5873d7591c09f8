//! GPU indexes on an agent that does not fence its GPUs.

use std::sync::Arc;

use serde_json::json;

use super::script::{Script, large_offer};
use gpujob_core::engine_io::{Input, MesosState};
use gpujob_core::model::amounts::ResourceKind;
use gpujob_core::model::ids::TaskAddress;
use gpujob_core::model::matching::Attribute;

fn offer_of_one_gpu() -> Input {
    let mut offer = large_offer(0);
    offer.attributes = Arc::new([("gpu_isolation".into(), Attribute::Values(vec!["none".into()]))].into());
    for piece in &mut offer.pieces {
        if piece.kind == ResourceKind::Gpu {
            piece.amount = 1000;
        }
    }
    Input::Offers(vec![offer])
}

#[test]
fn no_index_is_handed_out_beside_an_orphan_even_if_the_gpus_add_up() {
    let step = json!({"name": "a", "script": "x", "resources": {"gpu": 1}, "array": {"count": 2, "parallelism": 2}});
    let mut script = Script::start(json!({"steps": [step]}));
    script.give(offer_of_one_gpu());
    let orphan = TaskAddress { task_id: "other.a.1".into(), agent_id: "agent-0".into() };
    script.report_about(orphan.clone(), MesosState::Running);

    // This GPU may be the first index's, whose end has not been reported yet. The orphan would then hold the other.
    script.give(offer_of_one_gpu());
    assert_eq!(script.launches().len(), 1);

    script.report_about(orphan, MesosState::Killed);
    script.give(offer_of_one_gpu());
    assert_eq!(script.launches().len(), 2);
}
