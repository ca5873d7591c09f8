//! Parses a command's exit code from the Mesos executor's message, since updates have no field for the code.

/// Signals from number 1 on, each with glibc's description, which is all that Mesos reports, and its name.
#[rustfmt::skip]
const SIGNALS: [(&str, &str); 31] = [
    ("Hangup", "HUP"), ("Interrupt", "INT"), ("Quit", "QUIT"), ("Illegal instruction", "ILL"),
    ("Trace/breakpoint trap", "TRAP"), ("Aborted", "ABRT"), ("Bus error", "BUS"), ("Floating point exception", "FPE"),
    ("Killed", "KILL"), ("User defined signal 1", "USR1"), ("Segmentation fault", "SEGV"),
    ("User defined signal 2", "USR2"), ("Broken pipe", "PIPE"), ("Alarm clock", "ALRM"), ("Terminated", "TERM"),
    ("Stack fault", "STKFLT"), ("Child exited", "CHLD"), ("Continued", "CONT"), ("Stopped (signal)", "STOP"),
    ("Stopped", "TSTP"), ("Stopped (tty input)", "TTIN"), ("Stopped (tty output)", "TTOU"),
    ("Urgent I/O condition", "URG"), ("CPU time limit exceeded", "XCPU"), ("File size limit exceeded", "XFSZ"),
    ("Virtual timer expired", "VTALRM"), ("Profiling timer expired", "PROF"), ("Window changed", "WINCH"),
    ("I/O possible", "IO"), ("Power failure", "PWR"), ("Bad system call", "SYS"),
];
const SIGNAL_BASE: i32 = 128;

pub struct Signal {
    pub name: &'static str,
    pub description: &'static str,
}

/// Death by signal N gives 128+N, as in a shell.
pub fn parse(message: &str) -> Option<i32> {
    if let Some(code) = message.strip_prefix("Command exited with status ") {
        return code.parse::<u8>().ok().map(i32::from);
    }
    let described = message.strip_prefix("Command terminated with signal ")?.trim_end_matches(" (core dumped)");
    let position = SIGNALS.iter().position(|(description, _)| *description == described)?;
    Some(SIGNAL_BASE + 1 + position as i32)
}

pub fn signal(code: i32) -> Option<Signal> {
    let (description, name) = SIGNALS.get(usize::try_from(code - SIGNAL_BASE - 1).ok()?)?;
    Some(Signal { name, description })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_exit_status_is_read_back(code in 0..=255i32) {
            prop_assert_eq!(parse(&format!("Command exited with status {code}")), Some(code));
        }

        #[test]
        fn every_signal_is_read_as_its_number(index in 0..SIGNALS.len(), core in "( \\(core dumped\\))?") {
            let message = format!("Command terminated with signal {}{core}", SIGNALS[index].0);
            prop_assert_eq!(parse(&message), Some(129 + index as i32));
        }

        #[test]
        fn no_message_gives_a_code_outside_a_byte(text in "(Command exited with status |Command terminated with signal )?(-?[0-9]{0,12}|\\PC*)") {
            prop_assert!(parse(&text).is_none_or(|code| (0..=255).contains(&code)));
        }
    }

    #[test]
    fn well_known_signals_have_their_linux_numbers() {
        for (description, code) in [("Aborted", 134), ("Killed", 137), ("Segmentation fault", 139), ("Terminated", 143)]
        {
            assert_eq!(parse(&format!("Command terminated with signal {description}")), Some(code));
        }
    }
}
