//! The `gpujob` program against a real API server and real Mesos, driven through kubectl. Each test has its own cluster.

mod agents;
mod arrays;
mod bad_input;
mod chart;
mod cli;
mod containers;
mod edits;
mod failures;
mod gitops;
mod guards;
mod harness;
mod imports;
mod inputs;
mod kubernetes;
mod logs;
mod masters;
mod matching;
mod nodes;
mod offers;
mod oldest;
mod released;
mod restarts;
mod sharing;
mod steps;
mod validate;
mod workspaces;
