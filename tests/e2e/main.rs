//! The `gpujob` program against a real API server and real Mesos, driven through kubectl. Each test has its own cluster.

mod agents;
mod containers;
mod edits;
mod failures;
mod guards;
mod harness;
mod inputs;
mod kubernetes;
mod masters;
mod offers;
mod restarts;
mod steps;
mod validation;
mod workspaces;
