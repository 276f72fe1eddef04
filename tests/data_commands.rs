//! End-to-end tests of `synth`, `convert` and `inspect`, run through a shell.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

/// Runs `script` with only `ferrofm` on the `PATH`. Returns standard output, or standard error on failure.
fn run_shell(directory: &TempDir, script: &str) -> Result<String, String> {
    let binary_directory = Path::new(env!("CARGO_BIN_EXE_ferrofm")).parent().unwrap();
    let mut shell = Command::new("/bin/sh");
    let output =
        shell.args(["-c", script]).current_dir(directory).env("PATH", binary_directory).output().unwrap();
    let decode_text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(decode_text(output.stdout)) } else { Err(decode_text(output.stderr)) }
}

#[test]
fn synthetic_rows_are_converted_and_inspected() {
    let directory = TempDir::new().unwrap();
    run_shell(&directory, "ferrofm synth --rows 1000 --out rows.tsv").unwrap();
    let rows = std::fs::read_to_string(directory.path().join("rows.tsv")).unwrap();
    assert_eq!(run_shell(&directory, "ferrofm synth --rows 1000 --out -").unwrap(), rows);
    assert_ne!(run_shell(&directory, "ferrofm synth --rows 1000 --seed 2 --out -").unwrap(), rows);
    assert!(
        run_shell(&directory, "ferrofm synth --rows 1 --out rows.tsv").unwrap_err().contains("--overwrite")
    );

    let positive_count = rows.lines().skip(900).filter(|row| row.starts_with('1')).count();
    let split_summary = run_shell(&directory, "ferrofm convert rows.tsv --out data").unwrap();
    assert!(split_summary.contains(&format!("100 rows, {positive_count}.00% positive")), "{split_summary}");
    let description = run_shell(&directory, "ferrofm inspect data --max-ids 1 --width 15").unwrap();
    assert!(
        description.contains(&split_summary) && description.contains("78 rows: 4.9 KiB"),
        "{description}"
    );

    let error = run_shell(&directory, "ferrofm convert rows.tsv --out data --split none").unwrap_err();
    assert!(error.contains("--split was") && error.contains("--overwrite"), "{error}");
}

#[test]
fn suggested_command_runs_and_matches_columns_file() {
    let directory = TempDir::new().unwrap();
    let rows: String = (0..40).map(|row| format!("{},{},{}\n", row % 2, row % 5, row % 7)).collect();
    std::fs::write(directory.path().join("my log.csv"), format!("bought,user id,view count\n{rows}"))
        .unwrap();
    let ambiguity_error =
        run_shell(&directory, "ferrofm convert 'my log.csv' --out suggested --label bought").unwrap_err();
    run_shell(&directory, ambiguity_error.lines().last().unwrap()).unwrap();

    let roles = "label = 'bought'\nnumeric = ['view count']\ncategorical = ['user id']\n";
    std::fs::write(directory.path().join("roles.toml"), roles).unwrap();
    run_shell(&directory, "ferrofm convert 'my log.csv' --out from_file --columns roles.toml").unwrap();
    let [suggested, from_file] = ["suggested", "from_file"]
        .map(|name| run_shell(&directory, &format!("ferrofm inspect {name}")).unwrap());
    assert_eq!(suggested, from_file);
}

#[test]
fn suggested_options_quote_any_column_name() {
    let directory = TempDir::new().unwrap();
    let rows: String =
        (0..40).map(|row| format!("{},{},{},{}.5\n", row % 2, row % 5, row % 7, row % 2)).collect();
    let header = r#"label,"price, usd",-5" id,it's $(>made)"#;
    std::fs::write(directory.path().join("log.csv"), format!("{header}\n{rows}")).unwrap();
    let ambiguity_error = run_shell(&directory, "ferrofm convert log.csv --out data").unwrap_err();
    let command = ambiguity_error.lines().last().unwrap();
    let leak_error = run_shell(&directory, command).unwrap_err();
    let option = leak_error.split_once("Leave it out with ").unwrap().1.split_once(", or keep").unwrap().0;
    let log = run_shell(&directory, &format!("{command} {option} 2>&1")).unwrap();
    for role in ["numeric: price, usd\n", "categorical: -5\" id\n", "ignored: it's $(>made)\n"] {
        assert!(log.contains(role), "{log}");
    }
    assert!(!directory.path().join("made").exists());
}

#[test]
fn predictions_never_replace_an_input() {
    let (directory, rows) = (TempDir::new().unwrap(), "label,site\n1,a\n0,b\n");
    std::fs::create_dir(directory.path().join("logs")).unwrap();
    std::fs::write(directory.path().join("logs/day.csv"), rows).unwrap();
    run_shell(&directory, "ferrofm train logs --out run --max-steps 1 --device cpu").unwrap();
    for input in ["logs/day.csv", "logs", "'logs/*.csv'"] {
        let error =
            run_shell(&directory, &format!("ferrofm predict run {input} --out logs/day.csv")).unwrap_err();
        assert!(error.contains("is an input"), "{error}");
    }
    assert_eq!(std::fs::read_to_string(directory.path().join("logs/day.csv")).unwrap(), rows);
}

#[test]
fn column_of_unseen_values_logs_a_warning() {
    let directory = TempDir::new().unwrap();
    for (name, prefix) in [("old.csv", "a"), ("new.csv", "b")] {
        let rows: String =
            (0..200).map(|row| format!("{},{prefix}{},s{}\n", row % 2, row % 5, row % 7)).collect();
        std::fs::write(directory.path().join(name), format!("label,ad,site\n{rows}")).unwrap();
    }
    run_shell(&directory, "ferrofm train old.csv --out run --max-steps 1 --device cpu").unwrap();
    let capture_log =
        |file: &str| run_shell(&directory, &format!("ferrofm predict run {file} 2>&1 >/dev/null")).unwrap();
    assert!(!capture_log("old.csv").contains("unseen"));
    let log = capture_log("new.csv");
    assert!(log.contains("column ad: 100% of the values are unseen") && !log.contains("site"), "{log}");
}

#[test]
fn role_flags_match_the_columns_file_and_are_printed_and_inspected() {
    let directory = TempDir::new().unwrap();
    let fixture = concat!(env!("CARGO_MANIFEST_DIR"), "/datasets/tests/format-2");
    let convert_with = |output: &str, options: &str| {
        let command =
            format!("ferrofm convert '{fixture}/rows.csv' --out {output} --split time:80,20 {options}");
        run_shell(&directory, &format!("{command} 2>&1"))
    };
    let log = convert_with("from-file", &format!("--columns '{fixture}/columns.toml'")).unwrap();
    for line in [
        "label: click, like",
        "group: user",
        "list: tags",
        "history: seen (of item)",
        "vector: picture (2",
        "time: at",
    ] {
        assert!(log.contains(line), "{log}");
    }
    let flags = "--label click,like --group user --history seen=item --list tags --vector picture --time at";
    convert_with("from-flags", flags).unwrap();
    let description = run_shell(&directory, "ferrofm inspect from-flags").unwrap();
    assert_eq!(description, run_shell(&directory, "ferrofm inspect from-file").unwrap());
    let words = Vec::from_iter(description.split_whitespace()).join(" ");
    for row in
        ["like 50.00% 50.00% 50.00%", "picture 12.50% 2 -2 4", "seen 25.00% 1.375 3 item", "at.hour 12.50%"]
    {
        assert!(words.contains(row), "{description}");
    }
    let error = run_shell(&directory, "ferrofm convert rows.csv --out rejected --history seen").unwrap_err();
    assert!(error.contains("as in seen=item_id"), "{error}");
}

#[test]
fn column_of_rare_values_draws_a_warning() {
    let directory = TempDir::new().unwrap();
    let format_row = |row: u32| format!("{},r{},u{},s{}\n", row % 3 / 2, row / 2, row / 5, row % 7);
    let rows: String = (0..400).map(format_row).collect();
    std::fs::write(directory.path().join("log.csv"), format!("label,request,user,shop\n{rows}")).unwrap();
    let list_warnings = |command: &str| {
        let log = run_shell(&directory, &format!("ferrofm {command} 2>&1")).unwrap();
        Vec::from_iter(log.lines().filter_map(|line| Some(line.split_once("WARN ")?.1.to_owned())))
    };
    let [warning] = &list_warnings("convert log.csv --out data --split none")[..] else {
        panic!("expected one warning")
    };
    assert!(
        warning.starts_with("column request: 90% or more") && warning.ends_with("--ignore request"),
        "{warning}"
    );
    assert!(list_warnings("inspect data --min-count 5").is_empty());
    let [warning] = &list_warnings("inspect data --min-count 6")[..] else { panic!("expected one warning") };
    assert!(warning.starts_with("column user: 90% or more") && warning.contains("--min-count"), "{warning}");
}
