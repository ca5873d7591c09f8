//! The moments that a cron schedule names in a time zone.

use croner::Cron;
use croner::parser::{CronParser, Seconds, Year};
use jiff::civil::DateTime;
use jiff::tz::{AmbiguousOffset, TimeZone};
use jiff::{SignedDuration, Timestamp};

use super::time::Moment;
use crate::api::{FieldError, GpuCronJobSpec};

/// An upper bound on how far a change such as daylight saving moves the clock.
const LARGEST_SHIFT: SignedDuration = SignedDuration::from_hours(3);

const WEEKDAY_FIELD: usize = 4;

pub struct CronSchedule {
    cron: Cron,
    zone: TimeZone,
    /// The schedule runs in every hour, so it follows elapsed time when the clocks change.
    every_hour: bool,
}

/// The latest run up to `now`, and the first after it.
pub fn runs_around(spec: &GpuCronJobSpec, now: Moment) -> Result<(Option<Moment>, Moment), FieldError> {
    let runs = CronSchedule::new(&spec.schedule, spec.time_zone.as_deref())?.around(now);
    runs.ok_or(FieldError::new("spec.schedule", "names a day that never comes"))
}

/// Rewrites the weekdays `1/2` as `1-6/2`, as a Kubernetes CronJob reads them. croner would include 7, which is Sunday.
fn end_open_ranges_on_saturday(field: &str) -> String {
    let mut items = Vec::new();
    for item in field.split(',') {
        items.push(match item.split_once('/') {
            Some((first, step)) if first != "7" && !first.contains(['*', '-']) => format!("{first}-6/{step}"),
            _ => item.into(),
        });
    }
    items.join(",")
}

impl CronSchedule {
    pub fn new(text: &str, zone: Option<&str>) -> Result<Self, FieldError> {
        // `*/1` and `?` become `*`, as in a CronJob. That matters in the two day fields: if one is `*` only the other
        // counts, and otherwise a day may match either.
        let mut fields = Vec::new();
        for field in text.split_whitespace() {
            fields.push(match field {
                "*/1" | "?" => "*",
                "@midnight" => "@daily",
                other => other,
            });
        }
        let weekdays = fields.get(WEEKDAY_FIELD).map(|field| end_open_ranges_on_saturday(field));
        if let Some(weekdays) = &weekdays {
            fields[WEEKDAY_FIELD] = weekdays;
        }
        let text = &fields.join(" ");
        let parser =
            CronParser::builder().seconds(Seconds::Disallowed).year(Year::Disallowed).sloppy_ranges(true).build();
        let cron = parser.parse(text).map_err(|error| {
            FieldError::new("spec.schedule", format!("must be five cron fields, as in \"30 2 * * *\": {error}"))
        })?;
        let zone = TimeZone::get(zone.unwrap_or("UTC"))
            .map_err(|_| FieldError::new("spec.timeZone", "must be an IANA name, such as Europe/Berlin"))?;
        Ok(Self { cron, zone, every_hour: text == "@hourly" || fields.get(1) == Some(&"*") })
    }

    /// The moments at which a run set for the local `time` starts. If a clock change skips `time`, the run is late by
    /// the size of the change. If `time` occurs twice, only the first counts. Hourly schedules follow elapsed time.
    fn moments(&self, time: DateTime) -> impl Iterator<Item = Moment> + use<> {
        let candidates = self.zone.to_ambiguous_timestamp(time);
        let moments = match candidates.offset() {
            AmbiguousOffset::Gap { .. } if self.every_hour => [None, None],
            AmbiguousOffset::Fold { .. } if self.every_hour => [candidates.earlier().ok(), candidates.later().ok()],
            _ => [candidates.compatible().ok(), None],
        };
        moments.into_iter().flatten().map(|moment| Moment(moment.as_millisecond()))
    }

    /// The latest run up to `now`, and the first run after `now`. The cost does not grow with the runs missed.
    pub fn around(&self, now: Moment) -> Option<(Option<Moment>, Moment)> {
        let timestamp = Timestamp::from_millisecond(now.0).ok()?;
        let local = self.zone.to_datetime(timestamp).with().subsec_nanosecond(0).build().ok()?;
        // Every run within `LARGEST_SHIFT` of `now` is tried, and one more on each side, since a clock change can put
        // local times out of order.
        let from = local.checked_sub(LARGEST_SHIFT).ok()?;
        let to = local.checked_add(LARGEST_SHIFT).ok()?;
        let next = |time: &DateTime| self.cron.find_next_occurrence(time, false).ok();
        let mut times = Vec::new();
        times.extend(self.cron.find_previous_occurrence(&from, true).ok());
        times.extend(std::iter::successors(next(&from), next).take_while(|time| *time <= to));
        times.extend(next(&to));
        let (past, future): (Vec<_>, Vec<_>) =
            times.into_iter().flat_map(|time| self.moments(time)).partition(|moment| *moment <= now);
        Some((past.into_iter().max(), future.into_iter().min()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn runs(text: &str, from: &str, count: usize) -> Vec<String> {
        let schedule = CronSchedule::new(text, Some("Europe/Berlin")).unwrap();
        let next = |now: &Moment| {
            let (_, next) = schedule.around(*now)?;
            assert_eq!(schedule.around(next)?.0, Some(next));
            Some(next)
        };
        let start = Moment(from.parse::<Timestamp>().unwrap().as_millisecond());
        std::iter::successors(Some(start), next)
            .skip(1)
            .take(count)
            .map(|run| run.stamp().0.strftime("%d %H:%M").to_string())
            .collect()
    }

    #[test]
    fn a_daily_time_runs_once_on_the_days_that_skip_and_repeat_it() {
        assert_eq!(runs("30 2 * * *", "2027-03-27T00:00Z", 3), ["27 01:30", "28 01:30", "29 00:30"]);
        assert_eq!(runs("30 2 * * *", "2027-10-30T00:00Z", 3), ["30 00:30", "31 00:30", "01 01:30"]);
    }

    #[test]
    fn an_hourly_schedule_follows_real_time_through_both_changes() {
        assert_eq!(runs("30 * * * *", "2027-03-28T00:00Z", 3), ["28 00:30", "28 01:30", "28 02:30"]);
        assert_eq!(runs("@hourly", "2027-10-30T23:30Z", 3), ["31 00:00", "31 01:00", "31 02:00"]);
    }

    #[test]
    fn fields_mean_what_they_do_in_a_cronjob() {
        assert_eq!(runs("0 12 1 * 0", "2027-01-29T00:00Z", 3), ["31 11:00", "01 11:00", "07 11:00"]);
        assert_eq!(runs("0 12 */1 * MON", "2027-01-29T00:00Z", 2), ["01 11:00", "08 11:00"]);
        for weekdays in ["1/2", "MON/2", "1,3/2"] {
            let expected = ["01 11:00", "03 11:00", "05 11:00", "08 11:00"];
            assert_eq!(runs(&format!("0 12 * * {weekdays}"), "2027-01-30T00:00Z", 4), expected, "{weekdays}");
        }
        assert_eq!(runs("0 12 */2 * MON", "2027-02-06T00:00Z", 3), ["07 11:00", "08 11:00", "09 11:00"]);
        assert_eq!(runs("@midnight", "2027-01-29T00:00Z", 1), ["29 23:00"]);
        assert!(["* * * * * *", "61 * * * *", "soon"].iter().all(|text| CronSchedule::new(text, None).is_err()));
        assert!(CronSchedule::new("* * * * *", Some("Mars/Olympus")).is_err());
        assert_eq!(CronSchedule::new("0 0 30 2 *", None).unwrap().around(Moment(0)), None);
    }
}
