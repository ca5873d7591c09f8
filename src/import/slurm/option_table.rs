//! The options that sbatch has, and how their names may be shortened.

use gpujob_core::model::spelling;

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    /// The value is attached, or else is the next word.
    Value,
    AttachedValueIfAny,
}

const WITH_VALUE: &str = "account acctg-freq array batch bb bbf begin chdir cluster cluster-constraint clusters comment \
    constraint container container-id context core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task deadline \
    delay-boot dependency distribution error exclude export export-file extra extra-node-info gid gpu-bind gpu-freq gpus \
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint input job-name kill-on-invalid-dep licenses mail-type \
    mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mincpus network nodefile nodelist nodes ntasks \
    ntasks-per-core ntasks-per-gpu ntasks-per-node ntasks-per-socket open-mode output partition prefer priority profile \
    qos reservation segment signal sockets-per-node switches tasks-per-node thread-spec threads-per-core time time-min \
    tmp tres-bind tres-per-task uid wait-all-nodes wckey workdir wrap";
const WITH_OPTIONAL_VALUE: &str = "exclusive get-user-env nice no-kill oom-kill-step propagate requeue resv-ports";
const WITHOUT_VALUE: &str = "consolidate-segments contiguous hold ignore-pbs no-requeue overcommit oversubscribe \
    parsable quiet reboot spread-job spread-segments stepmgr test-only use-min-nodes verbose wait";

#[rustfmt::skip]
const SHORT_NAMES: [(char, &str); 32] = [
    ('A', "account"), ('a', "array"), ('B', "extra-node-info"), ('b', "begin"), ('C', "constraint"),
    ('c', "cpus-per-task"), ('D', "chdir"), ('d', "dependency"), ('e', "error"), ('F', "nodefile"), ('G', "gpus"),
    ('H', "hold"), ('i', "input"), ('J', "job-name"), ('k', "no-kill"), ('L', "licenses"), ('M', "clusters"),
    ('m', "distribution"), ('N', "nodes"), ('n', "ntasks"), ('O', "overcommit"), ('o', "output"), ('p', "partition"),
    ('Q', "quiet"), ('q', "qos"), ('S', "core-spec"), ('s', "oversubscribe"), ('t', "time"), ('v', "verbose"),
    ('W', "wait"), ('w', "nodelist"), ('x', "exclude"),
];

fn all_names() -> impl Iterator<Item = &'static str> {
    [WITH_VALUE, WITH_OPTIONAL_VALUE, WITHOUT_VALUE].into_iter().flat_map(str::split_whitespace)
}

pub fn takes(name: &str) -> Takes {
    let is_in = |names: &str| names.split_whitespace().any(|known| known == name);
    if is_in(WITH_VALUE) {
        Takes::Value
    } else if is_in(WITH_OPTIONAL_VALUE) {
        Takes::AttachedValueIfAny
    } else {
        Takes::Nothing
    }
}

pub fn find_short(letter: char) -> Option<&'static str> {
    SHORT_NAMES.iter().find(|(short, _)| *short == letter).map(|(_, name)| *name)
}

/// Accepts any unambiguous prefix. Returns `None` for an unknown name, which may belong to a site's plugin.
pub fn find_long(written: &str) -> Result<Option<&'static str>, String> {
    let mut matches: Vec<&str> = all_names().filter(|name| name.starts_with(written)).collect();
    if matches.contains(&written) {
        matches.retain(|name| *name == written);
    }
    match matches[..] {
        ["tasks-per-node"] => Ok(Some("ntasks-per-node")),
        ["workdir"] => Ok(Some("chdir")),
        [name] => Ok(Some(name)),
        [] => match spelling::similar_name(written, &Vec::from_iter(all_names())) {
            Some(name) => Err(format!("is no option of sbatch; did you mean --{name}?")),
            None => Ok(None),
        },
        [first, second, ..] => Err(format!("could be --{first} or --{second}; write the name out")),
    }
}
