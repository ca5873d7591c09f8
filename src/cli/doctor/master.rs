//! The checks on the leading master.

use super::Finding;
use crate::mesos::http::{Credentials, Http, HttpError};
use crate::mesos::operator::{FrameworkFacts, Operator, open_endpoints};

/// Each endpoint, and the flag that guards it.
const GUARDS: [(&str, &str); 3] = [
    ("/api/v1/scheduler", "--authenticate_http_frameworks --http_framework_authenticators=basic"),
    ("/api/v1", "--authenticate_http_readwrite"),
    ("/flags", "--authenticate_http_readonly"),
];

pub fn out_of_reach(error: &anyhow::Error) -> Finding {
    let message = error.to_string();
    if message.contains(&HttpError::Unauthorized.to_string()) {
        let fix = "give --mesos-master, with a --mesos-username-file and --mesos-password-file that are in the master's --credentials";
        return Finding::error("credentials", message, fix);
    }
    Finding::error(
        "master",
        message,
        "check --mesos-master, the network from here, and --mesos-ca-file if the master uses TLS",
    )
}

/// Also returns the controller's roles, if they can be told.
pub async fn check(
    operator: &Operator,
    http: &Http,
    name: &str,
    framework_id: Option<String>,
) -> (Vec<Finding>, Vec<String>) {
    let mut findings = vec![Finding::ok("master", format!("{} leads", operator.url.authority()))];
    let open = open_endpoints(http, &operator.url, &GUARDS.map(|(path, _)| path)).await;
    if !matches!(http.credentials, Credentials::None) && !open.contains(&"/api/v1") {
        findings.push(Finding::ok("credentials", "the master accepts them"));
    }
    if !open.is_empty() {
        let flags: Vec<&str> = GUARDS.iter().filter(|(path, _)| open.contains(path)).map(|(_, flag)| *flag).collect();
        let message = format!("the master lets anyone who can reach it use {}", open.join(", "));
        findings.push(Finding::warning(
            "authentication",
            message,
            format!("start it with --credentials and {}", flags.join(" ")),
        ));
    }

    let frameworks = match operator.frameworks().await {
        Ok(frameworks) => frameworks,
        Err(error) => {
            findings.push(Finding::warning(
                "role",
                format!("frameworks cannot be listed: {error}"),
                "allow GET_FRAMEWORKS on the master",
            ));
            return (findings, Vec::new());
        }
    };
    // Not everyone may read the ConfigMap with the id.
    let is_own =
        |framework: &FrameworkFacts| framework_id.as_ref().map_or(framework.name == name, |id| framework.id == *id);
    let own = frameworks.into_iter().filter(is_own).max_by_key(|framework| framework.connected);
    let accepted = operator.flags().await.ok().and_then(|mut flags| flags.remove("roles"));
    let mut fix =
        "the controller's log says why; check its own credentials, and the ACL register_frameworks".to_owned();
    fix.extend(accepted.map(|roles| format!(". Its --mesos-role must be one of the master's --roles: {roles}")));
    findings.push(match &own {
        Some(own) if own.connected => {
            Finding::ok("role", format!("the controller is subscribed under {}", own.roles.join(", ")))
        }
        Some(_) => Finding::error("role", "the controller's framework is not connected", fix),
        None => Finding::error("role", "the master shows no framework of this controller", fix),
    });
    (findings, own.map(|own| own.roles).unwrap_or_default())
}
