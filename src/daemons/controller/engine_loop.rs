//! Feeds the engine its inputs, calls `Engine::advance`, and starts the resulting effects.

use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::sync::oneshot;
use tokio::time::{MissedTickBehavior, interval, sleep};

use super::context::Controller;
use super::effects::{EffectRunner, InFlight};
use super::inbox::Message;
use super::metrics::Metrics;
use gpujob_core::engine_io::Lineage;
use gpujob_edges::clock::now;
use gpujob_engine::Engine;

/// Up to this many inputs are taken in before the engine acts, so that a burst is decided together.
const BATCH_SIZE: usize = 512;
/// How often the gauges are updated. Also bounds how late the engine notices a jump of the wall clock.
const GAUGE_PERIOD: Duration = Duration::from_secs(2);

pub struct EngineLoop<'a> {
    engine: Engine,
    effects: EffectRunner<'a>,
    metrics: &'a Metrics,
    in_flight: FuturesUnordered<InFlight<'a>>,
    lineage_sender: Option<oneshot::Sender<Lineage>>,
}

impl<'a> EngineLoop<'a> {
    pub fn new(
        controller: &'a Controller,
        effects: EffectRunner<'a>,
        lineage_sender: oneshot::Sender<Lineage>,
    ) -> Self {
        Self {
            engine: Engine::new(controller.config.clone(), now()),
            effects,
            metrics: &controller.metrics,
            in_flight: FuturesUnordered::new(),
            lineage_sender: Some(lineage_sender),
        }
    }

    /// Never returns.
    pub async fn run(&mut self, mut messages: UnboundedReceiver<Message>) {
        let mut batch = Vec::new();
        let mut gauge_timer = interval(GAUGE_PERIOD);
        gauge_timer.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut until_next_turn = Duration::ZERO;
        loop {
            tokio::select! {
                _ = messages.recv_many(&mut batch, BATCH_SIZE) => {}
                Some(answer) = self.in_flight.next() => {
                    if let Some(input) = answer {
                        batch.push(Message::Input(input));
                    }
                }
                _ = gauge_timer.tick() => self.metrics.set_gauges(Some(self.engine.gauges())),
                () = sleep(until_next_turn) => {}
            }
            for message in batch.drain(..) {
                self.handle(message);
            }
            self.send_lineage_once_known();
            until_next_turn = self.take_turn();
        }
    }

    fn handle(&mut self, message: Message) {
        match message {
            Message::Subscribed(subscription) => self.effects.use_subscription(*subscription),
            Message::Input(input) => self.engine.handle(now(), input),
        }
    }

    /// The lineage is the framework id and installation id in the jobs' status, known once all jobs are listed.
    fn send_lineage_once_known(&mut self) {
        if self.lineage_sender.is_some()
            && let Some(lineage) = self.engine.lineage()
            && let Some(sender) = self.lineage_sender.take()
        {
            // The receiver is gone only when this replica stops leading.
            let _ = sender.send(lineage);
        }
    }

    /// Returns how long to wait before the next call if no input arrives.
    fn take_turn(&mut self) -> Duration {
        for effect in self.engine.advance(now()) {
            if let Some(work) = self.effects.start(effect) {
                self.in_flight.push(work);
            }
        }
        match self.engine.next_deadline() {
            Some(deadline) => deadline.since(now().uptime).min(GAUGE_PERIOD),
            None => GAUGE_PERIOD,
        }
    }
}
