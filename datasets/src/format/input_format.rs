//! The options for reading raw files. A schema stores them, so that a run reads files as its training did.

use serde::{Deserialize, Serialize};

/// What the content of a raw file may not show.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct InputFormat {
    /// The text between two cells. By default it is detected.
    pub separator: Option<String>,
    /// The column names of a file that has none.
    #[serde(rename = "names")]
    pub column_names: Vec<String>,
    /// The label of a positive row. By default, labels have the standard spellings.
    pub positive_label: Option<String>,
    /// The label of a negative row, if there is a `positive_label`. By default it is the most common other label.
    pub negative_label: Option<String>,
}

impl InputFormat {
    /// Replaces each option that `overrides` has.
    pub fn apply_overrides(&mut self, overrides: Self) {
        self.separator = overrides.separator.or(self.separator.take());
        if !overrides.column_names.is_empty() {
            self.column_names = overrides.column_names;
        }
        if overrides.positive_label.is_some() && overrides.positive_label != self.positive_label {
            (self.positive_label, self.negative_label) = (overrides.positive_label, overrides.negative_label);
        }
    }
}
