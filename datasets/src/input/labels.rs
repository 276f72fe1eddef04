//! Labels that are one of two words, such as `>50K` and `<=50K`.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::ControlFlow;

use anyhow::{Result, bail, ensure};
use ferrofm_core::error::ErrorKind;
use ferrofm_storage::Location;

use super::file::InputFile;
use super::{cells, names};
use crate::format::input_format::InputFormat;

/// A word on at most one row in this many is more likely a bad row than one of two classes.
const BAD_ROW_DIVISOR: usize = 100;
const UNKNOWN_WORD_PROBLEM: &str = "is not a label";

/// Words are compared as categories, and in any case.
fn is_same_word(text: &[u8], word: &str) -> bool {
    match [text, word.as_bytes()].map(cells::parse_category) {
        [Ok(text), Ok(word)] => text.eq_ignore_ascii_case(&word),
        _ => false,
    }
}

fn is_standard_label(word: &str) -> bool {
    cells::parse_label(word.as_bytes(), true).is_ok()
}

impl InputFormat {
    /// Returns -1, 0 or 1.
    pub(crate) fn parse_label(&self, text: &[u8], decimal_comma: bool) -> Result<i8, &'static str> {
        let standard_label = cells::parse_label(text, decimal_comma);
        match (&self.positive_label, &self.negative_label) {
            (None, _) => standard_label,
            (Some(positive), _) if is_same_word(text, positive) => Ok(1),
            (_, Some(negative)) if is_same_word(text, negative) => Ok(0),
            (_, None) if !cells::is_missing(cells::trim_cell(text)) => Ok(0),
            // 0 and 1 keep their meaning, unless the two words could be giving them another.
            (Some(positive), Some(negative))
                if !is_standard_label(positive) && !is_standard_label(negative) =>
            {
                standard_label.or(Err(UNKNOWN_WORD_PROBLEM))
            }
            _ => Err(UNKNOWN_WORD_PROBLEM),
        }
    }

    /// Adds the two labels to a bad row's `problem`, if that is an error of [`Self::parse_label`].
    pub(super) fn add_label_words(&self, problem: &str) -> String {
        match (&self.positive_label, &self.negative_label) {
            (Some(positive), Some(negative)) if problem.ends_with(UNKNOWN_WORD_PROBLEM) => {
                format!("{problem}: `{positive}` or `{negative}`")
            }
            _ => problem.into(),
        }
    }
}

impl InputFile {
    /// Returns the format of this file, the first of `training_files`, with the negative label that they have. If no
    /// positive label is given, checks that none is needed.
    pub fn find_negative_label(
        &self,
        training_files: &[Location],
        label_index: usize,
    ) -> Result<InputFormat> {
        let format = self.input_format.clone();
        let Some(positive) = &format.positive_label else {
            return self.reject_unknown_words(label_index).map(|()| format);
        };
        if format.negative_label.is_some() {
            return Ok(format);
        }
        let is_negative = |word: &str| !is_same_word(word.as_bytes(), positive);
        let has_negative = |words: &[(String, usize)]| words.iter().any(|(word, _)| is_negative(word));
        let mut words = self.count_words(label_index, has_negative)?;
        for file in training_files.iter().filter(|file| !file.is_same_file(&self.file)) {
            if has_negative(&words) {
                break;
            }
            let input = self.open_later_file(file, label_index)?;
            if !input.is_blank() {
                words = input.count_words(input.find_column(&self.names[label_index])?, has_negative)?;
            }
        }
        let words = Vec::from_iter(words.into_iter().map(|(word, _)| word));
        ensure!(
            words.len() < 2 || !words.iter().all(|word| is_negative(word)),
            ErrorKind::Usage.make_error(format!(
                "{}: option `positive` is {positive}, but column {} has the labels {}",
                self.file,
                self.names[label_index],
                names::format_names(&words)
            ))
        );
        let negative_label = words.into_iter().find(|word| is_negative(word));
        if let Some(negative) = &negative_label {
            tracing::info!("labels: {positive} is positive, and {negative} is negative");
        }
        Ok(InputFormat { negative_label, ..format })
    }

    /// Asks which label is positive, if there are two and they are not the standard ones.
    fn reject_unknown_words(&self, label_index: usize) -> Result<()> {
        let is_standard_row = |row: &Vec<Vec<u8>>| {
            row.get(label_index).is_some_and(|cell| cells::parse_label(cell, true).is_ok())
        };
        // Reading would use up the stream that detection opened.
        if !self.first_rows.is_empty() && self.first_rows.iter().all(is_standard_row) {
            return Ok(());
        }
        let words =
            self.count_words(label_index, |words| !matches!(words, [(word, _)] if !is_standard_label(word)))?;
        if let [(common, common_count), (rare, rare_count)] = &words[..]
            && (!is_standard_label(common)
                || !is_standard_label(rare) && BAD_ROW_DIVISOR * rare_count > *common_count)
        {
            bail!(ErrorKind::InvalidData.make_error(format!(
                "{}: column {} has the labels {} and {}. Say which is positive, as with {}",
                self.file,
                self.names[label_index],
                cells::format_cell(common.as_bytes()),
                cells::format_cell(rare.as_bytes()),
                names::format_option("positive", &[rare])
            )));
        }
        Ok(())
    }

    /// The values of a column with their counts, most common first, in the blocks that it takes until `is_enough`.
    fn count_words(
        &self,
        column_index: usize,
        is_enough: impl Fn(&[(String, usize)]) -> bool,
    ) -> Result<Vec<(String, usize)>> {
        let mut words = Vec::new();
        self.visit_columns(vec![(column_index, None)], false, |columns| {
            let mut code_counts = vec![0; columns[0].strings.len()];
            columns[0].codes.iter().for_each(|&code| code_counts[usize::from(code)] += 1);
            let mut counts = BTreeMap::from_iter(words.drain(..));
            for (text, count) in columns[0].strings.iter().zip(code_counts).filter(|(_, count)| *count > 0) {
                if let Some(word) = cells::parse_category(text).ok().filter(|word| !cells::is_missing(word)) {
                    *counts.entry(String::from_utf8_lossy(&word).into_owned()).or_default() += count;
                }
            }
            words.extend(counts);
            words.sort_by_key(|&(_, count)| Reverse(count));
            if is_enough(&words) { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(words)
    }
}
