//! Time columns, and the split by time.

use arrow_array::TimestampMillisecondArray;
use chrono::{DateTime, Datelike, Timelike, Utc};

use super::*;

/// From Friday, 1 March 2024, over three weeks.
fn get_instant(row: u64) -> DateTime<Utc> {
    DateTime::from_timestamp(1_709_251_200 + 3660 * row as i64, 0).unwrap()
}

fn format_times(row_count: u64, format: fn(DateTime<Utc>) -> String) -> Vec<u8> {
    format_column(row_count, |row| format(get_instant(row)))
}

fn format_month_first(time: DateTime<Utc>) -> String {
    format!("{}/{}/{} {}", time.month(), time.day(), time.year(), time.time())
}

#[test]
fn every_spelling_of_a_time_is_inferred_and_gives_the_hour_and_the_weekday() {
    let directory = TestDirectory::new();
    let milliseconds = (0..500).map(|row| get_instant(row).timestamp_millis());
    let files = [
        encode_parquet_column(TimestampMillisecondArray::from_iter_values(milliseconds).with_timezone("UTC")),
        format_times(500, |time| time.naive_utc().to_string()),
        format_times(500, |time| {
            time.with_timezone(&"+09:00".parse::<chrono::FixedOffset>().unwrap()).to_rfc3339()
        }),
        format_times(500, |time| time.timestamp().to_string()),
        format_times(500, |time| time.timestamp_micros().to_string()),
        format_times(500, |time| {
            format!("{}{:02}", time.date_naive().to_string().replace('-', ""), time.hour())
        }),
        format_times(500, format_month_first),
        format_times(500, |time| format!("{}/{}/{} {}", time.day(), time.month(), time.year(), time.time())),
    ];
    let datasets = files.each_ref().map(|content| directory.convert_unsplit(content));
    assert!(datasets.iter().all(|dataset| dataset.get_fingerprint() == datasets[0].get_fingerprint()));
    assert_eq!(datasets[0].get_schema().categorical, ["x.hour", "x.weekday"]);

    let vocabularies = [0, 1].map(|field_index| {
        let (directory, mut values) = (datasets[0].location().join("vocabularies"), Vec::new());
        let record_value =
            |value: &str, _| value.parse::<u32>().map(|value| values.push(value)).map_err(Into::into);
        fit_features(&datasets[0]).visit_vocabulary(&directory, field_index, record_value).unwrap();
        values
    });
    let batches = score_batches(&datasets[0], directory.write_file("new", &files[4]), false).unwrap();
    for (example, time) in unpack_examples(&batches).iter().zip((0..).map(get_instant)) {
        let actual = [0, 1].map(|index| vocabularies[index][(example.ids[index] - FIRST_ID) as usize]);
        assert_eq!(actual, [time.hour(), time.weekday().num_days_from_monday()]);
    }
}

#[test]
fn ambiguous_dates_and_numbers_are_not_guessed() {
    let directory = TestDirectory::new();
    let message = directory.get_conversion_error(format_times(100, format_month_first), |_| ());
    assert_contains(&message, &["column x", "`3/1/2024 00:00:00` may have the day or the month first"]);
    let ids = format_column(200, |row| (1_200_000_000 + sample_index(row, 0, 900_000_000)).to_string());
    assert_contains(&directory.get_conversion_error(ids, |_| ()), &["a count or a category"]);
    let dates = directory.convert_unsplit(format_times(100, |time| time.date_naive().to_string()));
    assert_eq!(dates.get_schema().categorical, ["x"]);
}

#[test]
fn split_by_time_holds_out_the_latest_rows_and_breaks_ties_by_input_order() {
    let (directory, row_count) = (TestDirectory::new(), 3000);
    // Many rows share a time, some are before 1970, and some have none.
    let get_seconds = |row| (row % 50 != 0).then(|| 86_399 * (sample_index(row, 0, 90) as i64 - 20));
    let content = format_csv("label,w,at", row_count, |row| {
        vec![
            sample_index(row, 1, 2).to_string(),
            (row + 1).to_string(),
            get_seconds(row).map_or_default(|at| at.to_string()),
        ]
    });
    let mut options = build_options(&[directory.write_file("input", content)]);
    (options.roles.weight, options.roles.time) = (Some("w".into()), split_names("at"));
    let mut ordered_rows = Vec::from_iter(0..row_count);
    ordered_rows.sort_by_key(|&row| get_seconds(row));
    for (split, ends) in [("time:70,20,10", [0, 2100, 2700, 3000]), ("time:90,10", [0, 2700, 3000, 3000])] {
        options.split = split.parse().ok();
        // The limit gives several blocks.
        let resources = ConvertResources { memory_limit: 1 << 18, ..ConvertResources::default() };
        let dataset = convert_dataset(&options, &directory.allocate_location(), &resources, &()).unwrap();
        for (split, &[start, end]) in DatasetSplit::ALL.into_iter().zip(ends.array_windows()) {
            let mut actual = get_row_numbers(&read_examples(&dataset, &fit_features(&dataset), split));
            let mut expected = ordered_rows[start..end].to_vec();
            [&mut actual, &mut expected].into_iter().for_each(|rows| rows.sort_unstable());
            assert_eq!(actual, expected, "{split}");
        }
    }
}

#[test]
fn split_by_time_needs_one_time_column() {
    let directory = TestDirectory::new();
    let get_error = |content: Vec<u8>| {
        directory.get_conversion_error(content, |options| options.split = "time:90,10".parse().ok())
    };
    assert_contains(&get_error(format_column(20, |_| "a".into())), &["needs a time column", "option `time`"]);
    let two_times = format_csv("label,a,b", 20, |row| {
        vec![(row % 2).to_string(), get_instant(row).to_rfc3339(), get_instant(row).to_rfc3339()]
    });
    assert_contains(&get_error(two_times), &["any of a, b", "option `time`"]);
}
