//! Warm starts with `--init-from`, sample weights and negative downsampling.

use crate::click_logs::{Row, build_csv, build_plain_csv};
use crate::cluster::Cluster;
use crate::{TestDirectory, assert_close, assert_contains};

/// Builds a CSV log from each site's name, row count and click rate.
fn build_site_csv(sites: &[(&str, usize, f64)]) -> String {
    let mut rows = Vec::new();
    for &(site, row_count, click_rate) in sites {
        let count_clicks_before = |row_index: usize| (row_index as f64 * click_rate) as usize;
        let get_label = |row_index| count_clicks_before(row_index + 1) - count_clicks_before(row_index);
        rows.extend((0..row_count).map(|row_index| format!("{},{site}\n", get_label(row_index))));
    }
    "label,site\n".to_owned() + &rows.concat()
}

/// Options with which the model fits each site's click rate closely: no regularisation, and no held-out rows.
const UNREGULARIZED: &str =
    "--split none --epochs 8 --batch 64 --min-count 5 --set model.dropout=[] --set sparse.penalty=0";

#[test]
fn warm_start_matches_embeddings_by_category_and_accumulates_counts() {
    let directory = TestDirectory::new(1);
    directory.write_file(
        "monday.csv",
        build_site_csv(&[("a", 900, 0.8), ("b", 600, 0.1), ("c", 300, 0.5), ("rare", 3, 1.0)]),
    );
    // On Tuesday the frequency ranks are reversed, `c` is absent, and `rare` reaches `--min-count` only
    // together with Monday's count.
    directory.write_file(
        "tuesday.csv",
        build_site_csv(&[("new", 3000, 0.3), ("b", 2000, 0.1), ("a", 50, 0.8), ("rare", 3, 1.0)]),
    );
    directory.write_file("sites.csv", "site\na\nb\nc\nnew\n");
    directory.run_expecting_success(&format!("train monday.csv --out monday {UNREGULARIZED} --shards 2"));
    let monday = directory.predict_probabilities("monday", "sites.csv");
    assert_close(&monday[..3], &[0.8, 0.1, 0.5], 0.05);

    let warm_start = "tuesday.csv --split none --init-from monday";
    directory.run_expecting_success(&format!(
        "train {warm_start} --out frozen --set dense.rate=0 --set sparse.rate=0 --shards 3"
    ));
    assert_close(&directory.predict_probabilities("frozen", "sites.csv")[..3], &monday[..3], 1e-6);
    directory.run_expecting_success(&format!("train {warm_start} --out tuesday"));
    assert_close(&directory.predict_probabilities("tuesday", "sites.csv"), &[0.8, 0.1, 0.5, 0.3], 0.05);
    let read_table_row_count = |run| directory.read_summary(run)["table_rows"].as_u64().unwrap();
    assert_eq!(read_table_row_count("tuesday"), read_table_row_count("monday") + 2);
    directory.run_expecting_success(&format!("train {warm_start} --out capped --max-ids 2"));
    assert_eq!(read_table_row_count("capped"), read_table_row_count("monday") - 1);

    // Continuing on the same rows does not count them twice.
    directory.run_expecting_success("train monday.csv --split none --init-from monday --out again");
    assert_eq!(read_table_row_count("again"), read_table_row_count("monday"));

    // A continued run resumes after it has been moved.
    let hash = directory.read_model_hash("tuesday");
    std::fs::rename(directory.get_path("tuesday"), directory.get_path("moved")).unwrap();
    std::fs::remove_file(directory.get_path("moved/summary.json")).unwrap();
    std::fs::remove_dir_all(directory.get_path("moved/checkpoints")).unwrap();
    assert_contains(&directory.run_expecting_success(&format!("train {warm_start} --out moved")), &hash);

    assert_contains(
        &directory.run_expecting_error(&format!("train {warm_start} --out wider --set model.width=3")),
        "model.width",
    );
    assert_contains(
        &directory.run_expecting_error(&format!("train tuesday.csv --out moved {UNREGULARIZED}")),
        "--init-from",
    );
}

#[test]
fn continuing_on_the_same_rows_equals_training_for_longer() {
    let directory = TestDirectory::new(1);
    directory.write_file("log.csv", build_plain_csv(0, 200));
    // Every step uses all the rows and the same learning rates, so steps differ only in the optimizer state.
    let arguments = "log.csv --split none --batch 200 --lanes 1 --set train.schedule=constant --set model.dropout=[] \
         --set dense.rate=0.001";
    directory.run_expecting_success(&format!("train {arguments} --out uninterrupted --epochs 20"));
    directory.run_expecting_success(&format!("train {arguments} --out first --epochs 10"));
    directory.run_expecting_success(&format!("train {arguments} --out second --epochs 10 --init-from first"));
    assert_close(
        &directory.predict_probabilities("second", "log.csv"),
        &directory.predict_probabilities("uninterrupted", "log.csv"),
        1e-5,
    );
    directory.run_expecting_success(&format!("train {arguments} --out longer --epochs 25"));
    directory.run_expecting_success(&format!("train {arguments} --out third --epochs 5 --init-from second"));
    assert_close(
        &directory.predict_probabilities("third", "log.csv"),
        &directory.predict_probabilities("longer", "log.csv"),
        1e-5,
    );
}

#[test]
fn job_resumes_and_reruns_after_its_inputs_are_deleted() {
    let directory = TestDirectory::new(1);
    for (seed, name) in ["monday.csv", "tuesday/a.csv", "tuesday/b.csv"].into_iter().enumerate() {
        directory.write_file(name, build_plain_csv(seed as u64, 500));
    }
    directory.run_expecting_success("convert monday.csv --out data");
    let command_lines = [
        "train data --out monday",
        "train tuesday/*.csv --valid tuesday/b.csv --out next --init-from monday",
    ];
    let [monday_hash, next_hash] =
        [(command_lines[0], "monday"), (command_lines[1], "next")].map(|(command_line, run)| {
            directory.run_expecting_success(command_line);
            directory.read_model_hash(run)
        });
    directory.run_shell("rm -r data");
    assert_contains(&directory.run_expecting_success(command_lines[0]), &monday_hash);

    directory.run_shell("rm -r monday tuesday");
    assert_contains(&directory.run_expecting_success(command_lines[1]), &next_hash);
    directory.run_shell("rm -r next/summary.json next/checkpoints");
    assert_contains(&directory.run_expecting_success(command_lines[1]), &next_hash);
    assert_contains(
        &directory.run_expecting_error(&command_lines[1].replace("tuesday/*", "friday/*")),
        "no such file",
    );
    assert_contains(
        &directory.run_expecting_error(&command_lines[1].replace("monday", "sunday")),
        "is not a run",
    );
}

/// Builds a log with the comma-separated `columns`. Only `price` and `member` predict the label.
fn build_changing_csv(columns: &str) -> String {
    let format_cell = |row: &Row, name: &str| match name {
        "price" => row.signal.to_string(),
        "member" => format!("m{}", (2.0 * row.signal).round()),
        "shop" => ((row.noise * 8.0) as u8).to_string(),
        "bid" | "weather" => (row.noise * 1000.0).fract().to_string(),
        "past" | "earlier" => format!("\"[{}, {}]\"", row.index % 8, row.index % 3),
        _ => format!("k{}", row.index % (2 + name.len() as u64)),
    };
    build_csv(0, 600, columns, |row| {
        Vec::from_iter(columns.split(',').map(|name| format_cell(row, name))).join(",")
    })
}

/// With both learning rates at 0 and no batch norm, training changes nothing.
const FROZEN: &str = "--set dense.rate=0 --set sparse.rate=0 --max-steps 1";

#[test]
fn added_columns_leave_every_model_unchanged_at_the_start() {
    let directory = TestDirectory::new(1);
    directory.write_file("monday.csv", build_changing_csv("price,shop,city,zone,past,weather"));
    // The new columns sort before, between and after the old ones.
    directory.write_file(
        "tuesday.csv",
        build_changing_csv("price,shop,city,zone,past,weather,ad,member,bid,earlier"),
    );
    let roles = "--categorical shop --history past=shop --set model.batch_norm=false --set model.mlp=[8,4] --max-steps 20";
    for (index, options) in [
        "--model deepfm --set features.buckets=quantile",
        "--model xdeepfm --set model.cin=[4,4]",
        "--model lr",
        "--model wide-deep --set model.first_order=embeddings",
        "--model pnn",
        "--model dcn-v2",
        "--model mmoe",
    ]
    .into_iter()
    .enumerate()
    {
        // A new history shares trained rows, which a first-order or an FM's term sees at once.
        let history = if index < 3 { "--ignore earlier" } else { "--history earlier=shop" };
        directory.run_expecting_success(&format!("train monday.csv --out parent{index} {roles} {options}"));
        let log = directory.capture_log(&format!(
            "train tuesday.csv --out child{index} --init-from parent{index} {history} {FROZEN}"
        ));
        assert_contains(&log, "new columns: bid, ad, member");
        let [parent, child] = ["parent", "child"]
            .map(|run| directory.predict_probabilities(&format!("{run}{index}"), "tuesday.csv"));
        assert_close(&child, &parent, 1e-5);
    }
}

#[test]
fn changed_schema_is_learned_with_one_hash_across_layouts() {
    let directory = TestDirectory::new(1);
    directory.write_file("monday.csv", build_changing_csv("bid,shop,city,note"));
    directory.write_file("tuesday.csv", build_changing_csv("shop,member,note"));
    directory
        .run_expecting_success("train monday.csv --out monday --categorical shop --ignore note --lanes 2");
    assert_contains(
        &directory.run_expecting_error("train tuesday.csv --out next --init-from monday"),
        "--ignore 'bid,city'",
    );
    assert_contains(
        &directory.run_expecting_error("train monday.csv --out next --init-from monday --numeric shop"),
        "`shop` is numeric, but in the parent run it is categorical",
    );

    let options = "--init-from monday --ignore bid,city --epochs 8 --lanes 2";
    assert_contains(
        &directory.capture_log(&format!("train tuesday.csv --out next {options}")),
        "ignored: note",
    );
    assert!(directory.read_summary("next")["valid"]["auc"].as_f64().unwrap() > 0.75);
    Cluster::new(&directory, &format!("tuesday.csv --out cluster {options} --shards 3"), "", 0, 2)
        .run_to_completion();
    directory.run_expecting_success(&format!("train next/dataset --out converted {options}"));
    for run in ["cluster", "converted"] {
        assert_eq!(directory.read_model_hash(run), directory.read_model_hash("next"), "{run}");
    }
    // The next day's command may still name the dropped columns.
    directory.run_expecting_success("train tuesday.csv --out later --init-from next --ignore bid,city");
}

#[test]
fn removing_an_added_column_restores_the_parent() {
    let directory = TestDirectory::new(1);
    directory.write_file("narrow.csv", build_changing_csv("price,city,shop,past"));
    directory.write_file("wide.csv", build_changing_csv("price,city,shop,past,ad,bid,member,earlier"));
    for model in ["autoint", "din"] {
        for arguments in [
            format!(
                "narrow.csv --out {model} --model {model} --history past=shop --set model.batch_norm=false --max-steps 20"
            ),
            format!("wide.csv --out {model}-wide --init-from {model} --history earlier=shop {FROZEN}"),
            format!(
                "wide.csv --out {model}-narrow --init-from {model}-wide --ignore ad,bid,member,earlier {FROZEN}"
            ),
        ] {
            directory.run_expecting_success(&format!("train {arguments}"));
        }
        let expected = directory.predict_probabilities(model, "narrow.csv");
        assert_close(
            &directory.predict_probabilities(&format!("{model}-narrow"), "narrow.csv"),
            &expected,
            1e-5,
        );
    }
}

#[test]
fn downsampled_probabilities_are_corrected() {
    let directory = TestDirectory::new(1);
    directory.write_file("log.csv", build_site_csv(&[("a", 20_000, 0.05), ("b", 20_000, 0.01)]));
    directory.write_file("sites.csv", "site\na\nb\n");
    directory.run_expecting_success(&format!("train log.csv --out run {UNREGULARIZED} --keep-negatives 0.1"));
    assert_close(&directory.predict_probabilities("run", "sites.csv"), &[0.05, 0.01], 0.004);
    assert!(directory.read_summary("run")["rows_trained"].as_u64().unwrap() < 8 * 6000);
}

#[test]
fn sample_weight_equals_repeating_the_row() {
    let directory = TestDirectory::new(1);
    directory
        .write_file("log.csv", "label,site,w\n".to_owned() + &"1,a,3\n0,a,1\n1,b,1\n0,b,4\n".repeat(500));
    directory.write_file("sites.csv", "site\na\nb\n");
    directory.run_expecting_success(&format!("train log.csv --out run {UNREGULARIZED} --weight w"));
    assert_close(&directory.predict_probabilities("run", "sites.csv"), &[0.75, 0.2], 0.03);
}
