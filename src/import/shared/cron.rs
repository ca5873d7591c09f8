//! Rewrites the cron dialects of Aurora and Metronome.

use super::fields::Fields;
use gpujob_core::api::FieldError;
use gpujob_core::model::cron::CronSchedule;
use gpujob_core::model::time::Moment;

pub struct Cron {
    pub schedule: String,
    /// The original schedule was limited to certain years, but `schedule` runs every year.
    pub lost_years: bool,
}

pub fn read(source: &mut Fields, key: &str) -> Result<Cron, FieldError> {
    let text: String = source.require(key)?;
    let mut words: Vec<_> = text.split_whitespace().collect();
    if words.len() == 5 {
        // The sixth field, the year, is optional.
        words.push("*");
    }
    let [minute, hour, day, month, weekday, year] = words[..] else {
        return Err(source.error(key, "must be five cron fields, as in \"30 2 * * *\""));
    };
    // Prefix the weekday with `+` if both day fields are limited, so that a day must match both, as in Aurora and
    // Metronome. Without the `+`, a GpuCronJob runs on days that match either field.
    let limits_both_day_fields = !is_wildcard(day) && !is_wildcard(weekday);
    let plus = if limits_both_day_fields { "+" } else { "" };
    let schedule = format!("{minute} {hour} {day} {month} {plus}{weekday}");

    let parsed = CronSchedule::new(&schedule, None)
        .map_err(|why| source.error(key, format!("cannot be carried over: {why}")))?;
    if parsed.around(Moment(0)).is_none() {
        return Err(source.error(key, "names a day that never comes"));
    }
    if limits_both_day_fields {
        source.note(key, format!("becomes {schedule:?}, in which + asks for a day that matches both day fields"));
    }
    let lost_years = !is_wildcard(year);
    if lost_years {
        source.note(key, format!("the year {year} is not carried over, so the GpuCronJob is suspended"));
    }
    Ok(Cron { schedule, lost_years })
}

fn is_wildcard(field: &str) -> bool {
    ["*", "*/1", "?"].contains(&field)
}

pub fn time_zone(source: &mut Fields, key: &str) -> Result<Option<String>, FieldError> {
    let zone = source.text(key)?;
    match CronSchedule::new("@daily", zone.as_deref()) {
        Ok(_) => Ok(zone),
        Err(_) => Err(source.error(key, "must be an IANA name, such as Europe/Berlin")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn rewrite(text: &str) -> Result<Cron, FieldError> {
        read(&mut Fields::new(String::new(), json!({"cron": text}), &Default::default()).unwrap(), "cron")
    }

    #[test]
    fn the_first_run_is_the_one_that_the_source_meant() {
        for (text, first) in [
            ("0 0 13 * FRI", "1970-02-13"),
            ("0 0 1-31 * 1", "1970-01-05"),
            ("0 0 */2 * 0", "1970-01-11"),
            ("0 0 * * 7 *", "1970-01-04"),
            ("0 0 L * *", "1970-01-31"),
            ("0 0 * * 1#2", "1970-01-12"),
        ] {
            let schedule = CronSchedule::new(&rewrite(text).unwrap().schedule, None).unwrap();
            let (_, next) = schedule.around(Moment(0)).unwrap();
            assert_eq!(next.stamp().0.strftime("%F").to_string(), first, "{text}");
        }
    }

    #[test]
    fn a_year_is_lost_and_nonsense_is_refused() {
        assert!(rewrite("0 0 1 1 * 2031").unwrap().lost_years);
        for text in ["", "61 * * * *", "0 0 30 2 *", "*/0 * * * *", "é é é é é"] {
            assert!(rewrite(text).is_err_and(|error| error.path == "cron"), "{text}");
        }
    }
}
