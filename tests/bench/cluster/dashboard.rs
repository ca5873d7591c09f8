//! `gpujob ui` on a cluster with many jobs.

use std::time::Instant;

use testbed::eventually;

use crate::api::GPU_JOBS;
use crate::ours::Cluster;
use crate::table::{Table, Target};
use crate::{median, milliseconds, usage};

const REQUESTS: usize = 9;

pub struct Figures {
    listing_seconds: f64,
    first_page_seconds: f64,
    page_milliseconds: f64,
    page_kilobytes: f64,
    peak_megabytes: f64,
}

pub async fn measure(cluster: &Cluster) -> Figures {
    let start = Instant::now();
    cluster.api.list(GPU_JOBS).await;
    let listing_seconds = start.elapsed().as_secs_f64();

    let dashboard = cluster.bed.dashboard(&cluster.bed.kube.kubeconfig, &[]);
    let start = Instant::now();
    let page = eventually("the first page", || dashboard.get("/api/jobs"));
    let first_page_seconds = start.elapsed().as_secs_f64();
    let time_a_page = |_| {
        let start = Instant::now();
        dashboard.get("/api/jobs").unwrap();
        milliseconds(start.elapsed())
    };
    Figures {
        listing_seconds,
        first_page_seconds,
        page_milliseconds: median((0..REQUESTS).map(time_a_page).collect()),
        page_kilobytes: page.len() as f64 / 1000.0,
        peak_megabytes: usage::peak_megabytes(&dashboard.daemon),
    }
}

pub fn report(table: &mut Table, large: &Figures, small: &Figures) {
    let work = "The dashboard's first page of 10,000 jobs, s";
    table.compare(work, large.first_page_seconds, "listing the jobs", large.listing_seconds, Target::AtMost(1.5));
    let tenth = "a tenth of them";
    table.compare(
        "  a page once they are listed, ms",
        large.page_milliseconds,
        tenth,
        small.page_milliseconds,
        Target::AtMost(15.0),
    );
    table.compare("  its size, kB", large.page_kilobytes, tenth, small.page_kilobytes, Target::AtMost(1.1));
    table.state("  peak memory, MB", large.peak_megabytes, Target::None);
}
