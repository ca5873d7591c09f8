//! The checks on the leading master.

use super::agent_flags::value;
use super::finding::Finding;
use gpujob_edges::mesos::http::{Credentials, Http, HttpError};
use gpujob_edges::mesos::operator::{Flags, FrameworkFacts, Operator, open_endpoints};

struct Endpoint {
    path: &'static str,
    /// The master's flags that make the endpoint ask for credentials.
    authentication_flags: &'static str,
}

const ENDPOINTS: [Endpoint; 3] = [
    Endpoint {
        path: "/api/v1/scheduler",
        authentication_flags: "--authenticate_http_frameworks --http_framework_authenticators=basic",
    },
    Endpoint { path: "/api/v1", authentication_flags: "--authenticate_http_readwrite" },
    Endpoint { path: "/flags", authentication_flags: "--authenticate_http_readonly" },
];

pub fn connection_failure(error: &anyhow::Error) -> Finding {
    let message = error.to_string();
    if message.contains(&HttpError::Unauthorized.to_string()) {
        let fix = "give --mesos-master, with a --mesos-username-file and --mesos-password-file that are in the master's --credentials";
        return Finding::error("credentials", message, fix);
    }
    let fix = "check --mesos-master, the network from here, and --mesos-ca-file if the master uses TLS";
    Finding::error("master", message, fix)
}

pub async fn check_authentication(operator: &Operator, http: &Http) -> Vec<Finding> {
    let mut findings = Vec::new();
    let open = open_endpoints(http, &operator.url, &ENDPOINTS.map(|endpoint| endpoint.path)).await;
    let has_credentials = !matches!(http.credentials, Credentials::None);
    // The master's earlier answer on `/api/v1` proves the credentials only if that endpoint asks for credentials.
    if has_credentials && !open.contains(&"/api/v1") {
        findings.push(Finding::ok("credentials", "the master accepts them"));
    }
    if !open.is_empty() {
        let missing_flags: Vec<&str> = ENDPOINTS
            .iter()
            .filter(|endpoint| open.contains(&endpoint.path))
            .map(|endpoint| endpoint.authentication_flags)
            .collect();
        let message = format!("the master lets anyone who can reach it use {}", open.join(", "));
        let fix = format!("start it with --credentials and {}", missing_flags.join(" "));
        findings.push(Finding::error("authentication", message, fix));
    }
    match operator.flags().await {
        Ok(flags) => findings.extend(check_master_flags(&flags)),
        Err(error) => {
            let message = format!("its flags cannot be read, so they were not checked: {error}");
            findings.push(Finding::warning("master", message, "allow view_flags in the master's ACLs"));
        }
    }
    findings
}

pub struct FrameworkCheck {
    pub finding: Finding,
    /// Empty if the master does not show the controller's framework.
    pub roles: Vec<String>,
}

/// Checks that the controller is subscribed to the master.
pub async fn check_framework(operator: &Operator, name: &str, framework_id: Option<&str>) -> FrameworkCheck {
    let frameworks = match operator.frameworks().await {
        Ok(frameworks) => frameworks,
        Err(error) => {
            let message = format!("frameworks cannot be listed: {error}");
            let finding = Finding::warning("role", message, "allow GET_FRAMEWORKS on the master");
            return FrameworkCheck { finding, roles: Vec::new() };
        }
    };
    let is_ours = |framework: &FrameworkFacts| match framework_id {
        Some(id) => framework.id == id,
        // Fall back to the name, since not every user may read the ConfigMap that has the id.
        None => framework.name == name,
    };
    let framework = frameworks.into_iter().filter(is_ours).max_by_key(|framework| framework.connected);
    let fix = subscription_fix(operator).await;
    let Some(framework) = framework else {
        let finding = Finding::error("role", "the master shows no framework of this controller", fix);
        return FrameworkCheck { finding, roles: Vec::new() };
    };
    let finding = if framework.connected {
        Finding::ok("role", format!("the controller is subscribed under {}", framework.roles.join(", ")))
    } else {
        Finding::error("role", "the controller's framework is not connected", fix)
    };
    FrameworkCheck { finding, roles: framework.roles }
}

async fn subscription_fix(operator: &Operator) -> String {
    let mut fix =
        "the controller's log says why; check its own credentials, and the ACL register_frameworks".to_owned();
    if let Ok(flags) = operator.flags().await
        && let Some(roles) = flags.get("roles")
    {
        fix += &format!(". Its --mesos-role must be one of the master's --roles: {roles}");
    }
    fix
}

/// A missing flag is an error, since one namespace's steps could then read another's data.
fn check_master_flags(flags: &Flags) -> Vec<Finding> {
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
