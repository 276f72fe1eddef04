//! Every row of the inputs is read once, or the command fails and names the file.

use crate::click_logs::{build_csv, build_plain_csv};
use crate::{TestDirectory, assert_contains};

impl TestDirectory {
    /// Runs `convert`, and returns the training, validation and test row counts.
    fn count_converted_rows(&self, arguments: &str) -> [u64; 3] {
        let manifest = self.convert_for_manifest(arguments);
        [0, 1, 2].map(|split_index| manifest["parts"][split_index]["rows"].as_u64().unwrap())
    }

    fn get_conversion_error(&self, arguments: &str) -> String {
        self.run_expecting_error(&format!("convert {arguments} --out rejected"))
    }
}

#[test]
fn unescaped_quotes_are_literal_or_an_error_with_line_number() {
    let directory = TestDirectory::new(1);
    let get_query = |index| match index % 500 {
        7 => "\"red shoes",
        300 => "tv 55\"",
        _ => "hat",
    };
    let csv = build_csv(0, 3000, "price,query", |row| format!("{},{}", row.signal, get_query(row.index)));
    for (name, text) in [("log.tsv", csv.replace(',', "\t")), ("log.csv", csv)] {
        directory.write_file(name, text);
        directory.run_expecting_success(&format!("train {name} --out {name}.run --split none --epochs 1"));
        assert_eq!(directory.read_summary(&format!("{name}.run"))["rows_trained"], 3000);
        assert_eq!(directory.predict_probabilities(&format!("{name}.run"), name).len(), 3000);
    }
    directory.write_file("ambiguous.csv", "label,price,query\n1,1.5,hat\n0,2.5,\"red shoes\n1,3.5,tv 55\"\n");
    assert_contains(&directory.get_conversion_error("ambiguous.csv"), "line 3: a quote");
    directory.write_file("prose.csv", "label,price,review\n1,1.5,\"Good\nsmall, red, cheap\"\n0,2.5,bad\n");
    assert_eq!(directory.count_converted_rows("prose.csv"), [2, 0, 0]);
}

#[test]
fn default_split_holds_out_last_time_partition_but_no_entire_country() {
    let directory = TestDirectory::new(1);
    for index in 0..10 {
        for partition in [
            format!("countries/country=c{index}"),
            format!("days/day={index}"),
            format!("dates/p=2024-01-1{index}"),
        ] {
            directory.write_file(&format!("{partition}/part.csv"), build_plain_csv(index, 100));
        }
    }
    let get_split =
        |arguments| directory.convert_for_manifest(arguments)["origin"]["options"]["--split"].clone();
    assert_eq!([get_split("days --ignore day"), get_split("dates")], ["tail:90,10"; 2]);
    assert_eq!(get_split("countries --split tail:90,10"), "tail:90,10");
    let countries = &directory.convert_for_manifest("countries")["categorical"][0];
    assert_eq!((&countries["distinct"], &countries["unseen"][1]), (&10.into(), &0.into()));
    directory.run_expecting_success("convert countries --out converted");

    directory.write_file("copy.tsv", build_plain_csv(9, 100).replace(',', "\t"));
    assert_eq!(directory.count_converted_rows("countries --valid copy.tsv --ignore country"), [900, 100, 0]);
}

#[test]
fn glob_gives_same_rows_and_errors_as_its_directory() {
    let directory = TestDirectory::new(1);
    for (seed, name) in
        ["spark/a.csv", "spark/_temporary/0/a.csv", "spark/more.csv/part-0"].into_iter().enumerate()
    {
        directory.write_file(name, build_plain_csv(seed as u64, 100));
    }
    for input in ["spark", "spark/**/*.csv", "spark/*", "s*"] {
        assert_eq!(directory.count_converted_rows(input), [180, 20, 0], "{input}");
    }
    directory.write_file("spark/_delta_log/0.json", "{}");
    for input in ["spark/**/*.csv", "spark/more.csv/*", "s*/a.csv", "spark/a.csv"] {
        assert_contains(&directory.get_conversion_error(input), "Delta Lake");
    }
}

#[test]
fn error_names_the_unreadable_file() {
    let directory = TestDirectory::new(1);
    for (setup, name) in [
        ("ln -s gone.csv logs/b.csv", "b.csv"),
        ("touch logs/b.csv.gz", "b.csv.gz"),
        ("touch logs/b.parquet", "b.parquet"),
        ("mkfifo logs/b.csv", "b.csv"),
        ("gzip -k logs/a.csv", "a.csv.gz have the same rows"),
    ] {
        directory.run_shell("rm -rf logs");
        directory.write_file("logs/a.csv", build_plain_csv(0, 100));
        directory.run_shell(setup);
        ["logs", "logs/*"]
            .iter()
            .for_each(|input| assert_contains(&directory.get_conversion_error(input), name));
    }
}

#[test]
fn every_data_file_of_a_directory_is_read_and_nothing_else() {
    let directory = TestDirectory::new(1);
    directory.write_file("project/export#2", build_plain_csv(0, 100));
    directory.write_file("project/a.csv", build_plain_csv(1, 100));
    for name in ["lost+found/#123", "desktop.ini", "Thumbs.db", "Icon\r", "a.csv:Zone.Identifier"] {
        directory.write_file(&format!("project/{name}"), "[ZoneTransfer]\nZoneId=3\n");
    }
    assert_eq!(directory.count_converted_rows("project"), [180, 20, 0]);
    directory.run_expecting_success("convert project --out project/dataset");
    for run in ["project/run", "project/run", "project/second"] {
        directory.run_expecting_success(&format!("train project --out {run}"));
        assert_eq!(directory.read_model_hash(run), directory.read_model_hash("project/run"));
    }
    assert_eq!(directory.predict_probabilities("project/run", "project").len(), 200);
    assert_contains(&directory.run_expecting_error("train project --out project/"), "--out is the input");
}

#[test]
fn archive_with_two_matching_members_is_rejected() {
    let directory = TestDirectory::new(1);
    directory.write_file("a/train.txt", build_plain_csv(0, 100));
    directory.write_file("b/train.txt", build_plain_csv(1, 100));
    directory.run_shell("tar czf both.tar.gz a b");
    assert_contains(&directory.get_conversion_error("both.tar.gz"), "both a/train.txt and b/train.txt");
}

#[test]
fn held_out_files_are_neither_empty_nor_trained_on() {
    let directory = TestDirectory::new(1);
    for (seed, name) in ["log.csv", "held/a.csv", "held/b.csv"].into_iter().enumerate() {
        directory.write_file(name, build_plain_csv(seed as u64, 100));
    }
    for (flag, content) in [("--valid", ""), ("--test", "label,price,shop\n")] {
        directory.write_file("empty.csv", content);
        assert_contains(
            &directory.get_conversion_error(&format!("log.csv {flag} empty.csv")),
            "empty.csv has no rows",
        );
    }
    // These are the arguments after a shell has expanded `held/*.csv`.
    for arguments in ["log.csv --test held/a.csv held/b.csv", "--valid held/a.csv held/b.csv log.csv"] {
        assert_contains(
            &directory.run_expecting_error(&format!("train {arguments} --out run")),
            "held/b.csv follows",
        );
    }
    assert_eq!(directory.count_converted_rows("--valid held/a.csv log.csv held/b.csv"), [200, 100, 0]);
    assert_eq!(directory.count_converted_rows("log.csv --valid held/*.csv"), [100, 200, 0]);
}

#[test]
fn skipped_rows_are_limited_and_reported() {
    let directory = TestDirectory::new(1);
    directory.write_file("log.csv", build_plain_csv(0, 950) + &"1,2.5\n".repeat(50));
    assert_contains(
        &directory.run_expecting_error("train log.csv --out run --skip-bad-rows"),
        "50 of 1000 rows are bad",
    );
    directory.run_expecting_success("train log.csv --out run --skip-bad-rows --max-bad-rows 0.05");
    assert_eq!(directory.read_summary("run")["skipped_rows"], 50);
    assert_contains(&directory.run_expecting_error("evaluate run log.csv --skip-bad-rows"), "--max-bad-rows");
    assert_contains(
        &directory.run_expecting_success("evaluate run log.csv --skip-bad-rows --max-bad-rows 0.05 --json"),
        "\"skipped_rows\":50",
    );
}

#[test]
fn thousands_separators_are_rejected_in_every_file_and_command() {
    let directory = TestDirectory::new(1);
    directory.write_file("first.csv", "label;views\n1;640\n0;7\n0;1382\n");
    directory.write_file("second.csv", "label;views\n1;640\n0;1.382\n");
    directory.run_expecting_success("train first.csv --numeric views --out run");
    for command in [
        "convert first.csv second.csv --numeric views --out data",
        "convert first.csv --valid second.csv --numeric views --decimal-comma --out data",
        "evaluate run second.csv",
        "predict run second.csv",
    ] {
        assert_contains(
            &directory.run_expecting_error(command),
            "second.csv: in column views, the point in `1.382` may separate thousands",
        );
    }
}

#[test]
fn utf16_toml_files_are_decoded() {
    let directory = TestDirectory::new(1);
    let encode_utf16 =
        |text: &str| Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes));
    directory.write_file("log.csv", build_plain_csv(0, 100));
    directory.write_file("roles.toml", encode_utf16("ignore = ['shop']\r\n"));
    directory.write_file("job.toml", encode_utf16("[train]\r\nepochs = 7\r\n"));
    directory
        .run_expecting_success("train log.csv --out run --columns roles.toml --config job.toml --split none");
    assert_eq!(
        (&directory.read_summary("run")["rows_trained"], &directory.read_summary("run")["table_rows"]),
        (&700.into(), &0.into())
    );
}

#[test]
fn run_reads_inputs_with_its_own_format_options_unless_given_others() {
    let directory = TestDirectory::new(1);
    let csv = build_csv(0, 300, "price", |row| row.signal.to_string());
    let respell_row =
        |line: &str| format!("{}\x02{}\n", if line.starts_with('1') { "buy" } else { "skip" }, &line[2..]);
    directory.write_file("log.dat", String::from_iter(csv.lines().skip(1).map(respell_row)));
    directory
        .write_file("other.dat", directory.read_file("log.dat").replace('\x02', "~").replace("buy", "sale"));
    directory.write_file("log.csv", csv);
    let command_line = r"train log.dat --out words --separator \x02 --names label,price";
    assert_contains(&directory.run_expecting_error(command_line), "--positive");
    directory.run_expecting_success(&format!("{command_line} --positive buy"));
    directory.run_expecting_success("train log.csv --out plain");
    assert_eq!(directory.read_model_hash("words"), directory.read_model_hash("plain"));
    let expected = directory.run_expecting_success("evaluate plain log.csv");
    for arguments in ["log.dat", "other.dat --separator ~ --positive sale"] {
        assert_eq!(directory.run_expecting_success(&format!("evaluate words {arguments}")), expected);
    }
}
