//! Parses an instant: ISO 8601, a Unix time, or a date in another common spelling.

use chrono::{Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Utc};

use super::cells;
use crate::format::schema::DateFormat;

pub(crate) const MICROSECONDS_PER_SECOND: i64 = 1_000_000;
pub(crate) const AMBIGUOUS_DATE_PROBLEM: &str =
    "may have the day or the month first: save the column as ISO 8601, such as 2024-03-01 18:00";
const INVALID_TIME_PROBLEM: &str = "is not a time: ISO 8601, or Unix seconds, milliseconds or microseconds";

const DATE_FORMATS: [&str; 10] = [
    "%Y-%m-%d",
    "%Y/%m/%d",
    "%Y.%m.%d",
    "%d.%m.%Y",
    "%d %B %Y",
    "%d-%B-%Y",
    "%d/%B/%Y",
    "%B %d, %Y",
    "%B %d %Y",
    "%a, %d %B %Y",
];
const DAY_FIRST_FORMATS: [&str; 3] = ["%d/%m/%Y", "%d-%m-%Y", "%d/%m/%y"];
const MONTH_FIRST_FORMATS: [&str; 3] = ["%m/%d/%Y", "%m-%d-%Y", "%m/%d/%y"];
const TIME_FORMATS: [&str; 4] = ["%I:%M:%S%.f %p", "%I:%M %p", "%H:%M:%S%.f", "%H:%M"];

/// Returns the microseconds since 1970, or `None` for a missing cell. A time without an offset is in UTC.
pub(crate) fn parse_instant(
    text: &[u8],
    date_format: Option<DateFormat>,
) -> Result<Option<i64>, &'static str> {
    let text = cells::trim_cell(text);
    if cells::is_missing(text) || text == b"NaT" {
        return Ok(None);
    }
    let text = str::from_utf8(text).map_err(|_| INVALID_TIME_PROBLEM)?;
    if let Ok(number) = fast_float2::parse(text) {
        return parse_numeric_time(number, date_format).map(Some).ok_or(INVALID_TIME_PROBLEM);
    }
    if let Ok(instant) = arrow_cast::parse::string_to_datetime(&Utc, text) {
        return Ok(Some(instant.timestamp_micros()));
    }
    let parse_in_order = |format| match format {
        DateFormat::DayFirst => parse_with_formats(text, &DAY_FIRST_FORMATS),
        DateFormat::MonthFirst => parse_with_formats(text, &MONTH_FIRST_FORMATS),
        DateFormat::Digits | DateFormat::ShortYearDigits => None,
    };
    match date_format.and_then(parse_in_order).or_else(|| parse_with_formats(text, &DATE_FORMATS)) {
        Some(instant) => Ok(Some(instant)),
        None if parse_in_order(DateFormat::DayFirst).or(parse_in_order(DateFormat::MonthFirst)).is_none() => {
            Err(INVALID_TIME_PROBLEM)
        }
        None if date_format.is_none() => Err(AMBIGUOUS_DATE_PROBLEM),
        None => Err("has its day and month in another order than the column's other dates"),
    }
}

/// Two cells that hold a `u64` in the order of the instants. A missing instant is the earliest.
pub(crate) fn encode_sort_key(instant: Option<i64>) -> [u32; 2] {
    bytemuck::cast(instant.unwrap_or(i64::MIN).abs_diff(i64::MIN))
}

/// The magnitude of a Unix time tells its unit: 1e11 is the year 5138 in seconds, and 1973 in milliseconds.
fn parse_numeric_time(number: f64, date_format: Option<DateFormat>) -> Option<i64> {
    let parse_digits = |digits: String| {
        let has_whole_fields = [8, 10, 12, 14].contains(&digits.len());
        let time = NaiveDateTime::parse_from_str(&format!("{digits:0<14}"), "%Y%m%d%H%M%S").ok()?;
        (has_whole_fields && (1900..2200).contains(&time.year())).then(|| time.and_utc().timestamp_micros())
    };
    match number.abs() {
        // As Unix milliseconds, these digits would be past the year 2500.
        1.9e13..2.2e13 => parse_digits(number.to_string()),
        _ if date_format == Some(DateFormat::Digits) => parse_digits(number.to_string()),
        _ if date_format == Some(DateFormat::ShortYearDigits) => parse_digits(format!("20{number}")),
        ..1e11 => Some((number * 1e6).round() as i64),
        ..1e14 => Some((number * 1e3).round() as i64),
        ..1e17 => Some(number as i64),
        ..1e19 => Some((number / 1e3).round() as i64),
        _ => None,
    }
}

/// Parses a date in one of `date_formats`, and then any time of day and any offset from UTC.
fn parse_with_formats(text: &str, date_formats: &[&str]) -> Option<i64> {
    let dates = date_formats.iter().filter_map(|format| NaiveDate::parse_and_remainder(text, format).ok());
    // `%Y` also matches a day or a two-digit year.
    dates.filter(|(date, _)| date.year() >= 1000).find_map(|(date, rest)| {
        let (time, rest) = match rest.strip_prefix([' ', 'T', ',', ':']).map(str::trim_start) {
            None => (NaiveTime::MIN, rest),
            Some(rest) => {
                TIME_FORMATS.iter().find_map(|format| NaiveTime::parse_and_remainder(rest, format).ok())?
            }
        };
        let offset_seconds = match rest.trim_start() {
            "" | "Z" | "UTC" | "GMT" => 0,
            offset => offset.parse::<FixedOffset>().ok()?.local_minus_utc(),
        };
        let local_instant = date.and_time(time).and_utc().timestamp_micros();
        Some(local_instant - i64::from(offset_seconds) * MICROSECONDS_PER_SECOND)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const EXPECTED: Option<i64> = Some(1_709_316_000 * MICROSECONDS_PER_SECOND);

    #[test]
    fn every_spelling_gives_the_same_instant() {
        let spellings = [
            "2024-03-01 18:00:00",
            "2024-03-01T18:00",
            "2024-03-01T20:00:00+02:00",
            "2024-03-01 18:00:00.000 UTC",
            "1709316000",
            "1709316000000.0",
            "1709316000000000",
            "1709316000000000000",
            "20240301180000",
            "2024/3/1 18:00",
            "01.03.2024 18:00",
            "March 1, 2024 6:00 PM",
            "01/Mar/2024:13:00:00 -0500",
            "Fri, 01 Mar 2024 18:00:00 GMT",
        ];
        for text in spellings {
            assert_eq!(parse_instant(text.as_bytes(), None), Ok(EXPECTED), "{text}");
        }
        assert_eq!(parse_instant(b"20240301", Some(DateFormat::Digits)), parse_instant(b"2024-03-01", None));
        assert_eq!(parse_instant(b"2024030118", Some(DateFormat::Digits)), Ok(EXPECTED));
        assert_eq!(parse_instant(b"24030118", Some(DateFormat::ShortYearDigits)), Ok(EXPECTED));
        assert_eq!(parse_instant(b"NaT", None), Ok(None));
        for text in ["noon", "inf", "2024-03-01 18:00 CET"] {
            assert_eq!(parse_instant(text.as_bytes(), None), Err(INVALID_TIME_PROBLEM), "{text}");
        }
    }

    #[test]
    fn slashed_dates_need_an_order() {
        assert_eq!(parse_instant(b"3/1/2024 18:00", None), Err(AMBIGUOUS_DATE_PROBLEM));
        assert_eq!(parse_instant(b"3/1/24 6:00 PM", Some(DateFormat::MonthFirst)), Ok(EXPECTED));
        assert_eq!(parse_instant(b"01/03/2024 18:00", Some(DateFormat::DayFirst)), Ok(EXPECTED));
        assert!(parse_instant(b"13/03/2024", Some(DateFormat::MonthFirst)).is_err());
    }
}
