//! The checks on the flags that keep one namespace's steps from reading another's. A missing flag is an error.

use super::agent_flags::{has_isolator, value};
use super::finding::Finding;
use gpujob_edges::mesos::operator::Flags;

pub fn check_agent_flags(flags: &Flags) -> Vec<Finding> {
    let mut findings = Vec::new();
    if value(flags, "switch_user") == "false" {
        let message = "every step runs as the agent's own user, and so can read every namespace's secrets and files";
        findings.push(Finding::error("users", message, "run the agent as root, with --switch_user"));
    }
    for (isolator, consequence) in [
        ("namespaces/pid", "a step can read other tasks' commands and secrets in /proc"),
        ("linux/nnp", "a setuid program in a step's image makes the step root"),
    ] {
        if !has_isolator(flags, isolator) {
            let message = format!("without {isolator}, {consequence}");
            findings.push(Finding::error("isolators", message, format!("add {isolator} to --isolation")));
        }
    }
    if value(flags, "authenticate_http_executors") != "true" {
        findings.push(Finding::error(
            "authentication",
            "a step can pose as another task's executor, and is then sent that task's secrets",
            "start the agent with --http_command_executor, --authenticate_http_executors, --jwt_secret_key and --acls",
        ));
    } else if !flags.contains_key("acls") {
        findings.push(Finding::error(
            "authentication",
            "without ACLs, the token of any task's executor opens the agent's whole API",
            "start the agent with --acls='{}'",
        ));
    }
    findings
}

pub fn check_master_flags(flags: &Flags) -> Vec<Finding> {
    let mut findings = Vec::new();
    for (flag, consequence) in [
        ("authenticate_frameworks", "register a framework, and run tasks as any user"),
        ("authenticate_agents", "register an agent, and is then sent tasks with their secrets"),
    ] {
        if value(flags, flag) != "true" {
            let message = format!("anyone who can reach the master may {consequence}");
            findings.push(Finding::error(
                "authentication",
                message,
                format!("start it with --credentials and --{flag}"),
            ));
        }
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::doctor::finding::Level;

    #[test]
    fn each_flag_that_keeps_namespaces_apart_is_an_error_when_it_is_missing() {
        let safe = [
            ("switch_user", "true"),
            ("isolation", "namespaces/pid,linux/nnp"),
            ("authenticate_http_executors", "true"),
            ("acls", ""),
        ];
        let safe: Flags = safe.map(|(name, value)| (name.into(), value.into())).into();
        assert!(check_agent_flags(&safe).is_empty());
        for (flag, changed, fix) in [
            ("switch_user", Some("false"), "agent's own user"),
            ("isolation", Some("linux/nnp"), "namespaces/pid"),
            ("isolation", Some("namespaces/pid"), "linux/nnp"),
            ("authenticate_http_executors", Some("false"), "pose as"),
            ("acls", None, "without ACLs"),
        ] {
            let mut flags = safe.clone();
            flags.remove(flag);
            flags.extend(changed.map(|value| (flag.into(), value.into())));
            let findings = check_agent_flags(&flags);
            assert!(matches!(&findings[..], [one] if one.level == Level::Error && one.message.contains(fix)), "{flag}");
        }
    }
}
