//! The `gpujob` program against a real API server and real Mesos, driven through kubectl. Each test has its own cluster.

mod agents;
mod arrays;
mod chart;
mod containers;
mod edits;
mod failures;
mod gitops;
mod guards;
mod harness;
mod inputs;
mod kubernetes;
mod masters;
mod matching;
mod nodes;
mod offers;
mod restarts;
mod sharing;
mod steps;
mod validation;
mod workspaces;
