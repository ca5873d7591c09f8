//! Which environment variables a job may set.

const RESERVED_PREFIXES: [&str; 3] = ["MESOS_", "LIBPROCESS_", "GPUJOB_"];
const RESERVED_NAMES: [&str; 2] = ["CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

/// The controller sets these for the tasks of a gang.
pub const RANK_NAMES: [&str; 4] = ["NODE_RANK", "NNODES", "MASTER_ADDR", "MASTER_PORT"];

/// Variables that change how the Mesos executor behaves, through the loader, libc, a shell or a linked library.
#[rustfmt::skip]
const EXECUTOR_PREFIXES: [&str; 22] = [
    "LD_", "GLIBC_", "GCONV_", "MALLOC_", "NSS_", "RESOLV_", "BASH", "GLOG_", "GOOGLE_LOG", "FLAGS_", "OPENSSL_", "SSL",
    "SASL_", "KRB5", "GSS_", "GRPC_", "LIBEV_", "EVENT_", "TCMALLOC_", "CPUPROFILE", "HEAPPROFILE", "GNUTLS_",
];
#[rustfmt::skip]
const EXECUTOR_NAMES: [&str; 16] = [
    "PATH", "LOCPATH", "NLSPATH", "HOSTALIASES", "RES_OPTIONS", "LOCALDOMAIN", "TMPDIR", "TZDIR", "GETCONF_DIR",
    "NIS_PATH", "RANDFILE", "TEST_TMPDIR", "ENV", "IFS", "PS4", "SHELLOPTS",
];

pub fn is_name(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Refuses the keys `true` and `false`, which are what kubectl makes of an unquoted key such as `y` or `n`.
pub fn check_key(name: &str) -> Result<(), String> {
    if name == "true" || name == "false" {
        return Err(format!("a name reads as {name}, as y, n, yes, no, on and off do in YAML; put it in quotes"));
    }
    Ok(())
}

/// Checks the name of a parameter or an output. An output's name is also a file name.
pub fn check_value_name(name: &str) -> Result<(), String> {
    let is_valid = name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
        && name.len() <= 63
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte));
    if !is_valid {
        return Err(format!(
            "{:?} is not a usable name; use up to 63 letters, digits and underscores",
            format!("{name:.70}")
        ));
    }
    Ok(())
}

/// Checks a variable of a step that runs under our executor, which gives it to the step's program alone.
pub fn check(name: &str) -> Result<(), String> {
    if !is_name(name) {
        return Err(format!("{name:?} is not a variable's name; use letters, digits and underscores"));
    }
    if is_listed(name, &RESERVED_NAMES, &RESERVED_PREFIXES) {
        return Err(format!("{name} is reserved; choose another name"));
    }
    Ok(())
}

/// Checks a variable of a step that runs its image's entrypoint. The rules are stricter, since the Mesos executor,
/// which is root with an image, inherits such variables under their real names.
pub fn check_for_entrypoint(name: &str) -> Result<(), String> {
    check(name)?;
    if is_listed(name, &EXECUTOR_NAMES, &EXECUTOR_PREFIXES) {
        return Err(format!(
            "{name} would steer the Mesos executor; set command, so that it reaches only your program"
        ));
    }
    Ok(())
}

/// Refuses variables that would make curl read settings or write files as root. The executor passes an entrypoint's
/// variables on to the curl that runs an HTTP check.
pub fn check_for_curl(name: &str) -> Result<(), String> {
    let names = ["HOME", "XDG_CONFIG_HOME", "NETRC", "QLOGDIR"];
    if is_listed(name, &names, &["CURL_"]) || name.to_lowercase().ends_with("_proxy") {
        return Err(format!("{name} would steer the http check; set command, so that it reaches only your program"));
    }
    Ok(())
}

/// The name of a port, a group or a resource as the end of a variable's name.
pub fn suffix(name: &str) -> String {
    name.to_uppercase().replace(|character: char| !character.is_ascii_alphanumeric(), "_")
}

pub fn of_port(name: &str) -> String {
    format!("GPUJOB_PORT_{}", suffix(name))
}

fn is_listed(name: &str, names: &[&str], prefixes: &[&str]) -> bool {
    names.contains(&name) || prefixes.iter().any(|prefix| name.starts_with(prefix))
}
