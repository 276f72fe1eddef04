//! The HTML report: one page with no scripts and no external resources. The template escapes all text.

use std::iter::zip;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use askama::Template;
use ferrofm_run::{JobStatus, JournalEntry, JournalEntryKind, Metrics};

use crate::chart::Chart;
use crate::status_charts::build_charts;

/// Checkpoints are listed only among this many latest journal entries, so that recoveries stay easy to find.
const RECENT_ENTRY_COUNT: usize = 20;

#[derive(Template)]
#[template(path = "report.html")]
struct PageTemplate<'a> {
    status: &'a JobStatus,
    has_auto_refresh: bool,
    /// The label and the formatted value of each number at the top of the page.
    summary_rows: Vec<(&'static str, String)>,
    /// With several labels, the cells of each one's row in each split.
    label_rows: Vec<[String; 6]>,
    charts: Vec<Chart>,
    /// Each activity's percentage of the step time.
    activity_percentages: Vec<(&'static str, f64)>,
    journal_entries: Vec<&'a JournalEntry>,
    config_toml: String,
}

/// Renders `status` as HTML. If `is_live`, the page reloads itself until the job ends.
pub fn render_page(status: &JobStatus, is_live: bool) -> Result<String> {
    let page = PageTemplate {
        status,
        has_auto_refresh: is_live && !status.state.is_final(),
        summary_rows: build_summary_rows(status),
        label_rows: build_label_rows(status),
        charts: build_charts(status),
        activity_percentages: compute_activity_percentages(status),
        journal_entries: select_journal_entries(status),
        config_toml: status.plan.config.to_toml()?,
    };
    Ok(page.render()?)
}

/// Formats `unix_seconds` as RFC 3339. The template passes its arguments by reference.
fn format_timestamp(unix_seconds: &f64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_secs(*unix_seconds as u64)).to_string()
}

/// The metrics of the best model on the validation rows and on the test rows.
fn get_split_metrics(status: &JobStatus) -> [Option<&Metrics>; 2] {
    let test_metrics = status.summary.as_ref().and_then(|summary| summary.test.as_ref());
    [status.progress.get_best_validation().map(|best| &best.metrics), test_metrics]
}

fn format_auc(auc: Option<f64>) -> String {
    auc.map_or("none: one class".into(), |auc| format!("{auc:.4}"))
}

fn build_label_rows(status: &JobStatus) -> Vec<[String; 6]> {
    let mut rows = Vec::new();
    for (split, metrics) in zip(["validation", "test"], get_split_metrics(status)) {
        for (label, metrics) in metrics.iter().flat_map(|metrics| &metrics.labels) {
            rows.push([
                label.clone(),
                split.into(),
                metrics.row_count.to_string(),
                format_auc(metrics.auc),
                format!("{:.4}", metrics.logloss),
                metrics.group_auc.map(|auc| format!("{auc:.4}")).unwrap_or_default(),
            ]);
        }
    }
    rows
}

fn build_summary_rows(status: &JobStatus) -> Vec<(&'static str, String)> {
    let (plan, progress) = (&status.plan, &status.progress);
    let mut rows = Vec::new();
    let titles = [
        ["Validation AUC", "Validation group AUC", "Validation logloss"],
        ["Test AUC", "Test group AUC", "Test logloss"],
    ];
    for ([auc_title, group_auc_title, logloss_title], metrics) in zip(titles, get_split_metrics(status)) {
        if let Some(metrics) = metrics {
            rows.push((auc_title, format_auc(metrics.auc)));
            rows.extend(metrics.group_auc.map(|auc| (group_auc_title, format!("{auc:.4}"))));
            rows.push((logloss_title, format!("{:.4}", metrics.logloss)));
        }
    }
    rows.extend([
        ("Steps", format!("{} of {}", progress.step, plan.step_count)),
        ("Rows per second", format!("{:.0}", status.get_rows_per_second())),
        ("Table rows", plan.table_row_count.to_string()),
        ("Recoveries", status.count_recoveries().to_string()),
    ]);
    rows
}

/// Returns no activities if no time has been recorded.
fn compute_activity_percentages(status: &JobStatus) -> Vec<(&'static str, f64)> {
    let activities = status.progress.time_breakdown.list_activities();
    let total_seconds: f64 = activities.iter().map(|(_, seconds)| seconds).sum();
    let activities = activities.into_iter().filter(|_| total_seconds > 0.0);
    activities.map(|(name, seconds)| (name, 100.0 * seconds / total_seconds)).collect()
}

/// Returns the journal without its older checkpoints, newest entry first.
fn select_journal_entries(status: &JobStatus) -> Vec<&JournalEntry> {
    let entries = status.journal.iter().rev().enumerate();
    entries
        .filter(|(index, entry)| *index < RECENT_ENTRY_COUNT || entry.kind != JournalEntryKind::Checkpoint)
        .map(|(_, entry)| entry)
        .collect()
}
