//! The flags that describe raw files.

use anyhow::{Result, ensure};
use clap::builder::NonEmptyStringValueParser;
use ferrofm::InputFormat;
use ferrofm_datasets::ColumnNames;

#[derive(clap::Args)]
pub struct InputFlags {
    /// The text between two cells, such as ' ', '::', '\t' or '\x01' [default: the run's, or detected]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, value_parser = parse_separator)]
    separator: Option<String>,

    /// The column names of files that have none [default: the run's, or column1, column2 and so on]
    #[arg(long = "names", value_name = "A,B")]
    column_names: Vec<ColumnNames>,

    /// The label of a positive row, where the label is one of two words [default: the run's, or 1, true or yes]
    #[arg(long = "positive", value_name = "VALUE", allow_negative_numbers = true, value_parser = NonEmptyStringValueParser::new())]
    positive_label: Option<String>,
}

impl InputFlags {
    pub fn to_format(&self) -> InputFormat {
        InputFormat {
            separator: self.separator.clone(),
            column_names: ColumnNames::flatten(&self.column_names),
            positive_label: self.positive_label.clone(),
            negative_label: None,
        }
    }
}

/// Accepts the escapes of control characters, which are hard to type in a shell: `\t`, `\x01`, `\u0001` and `\001`.
fn parse_separator(text: &str) -> Result<String> {
    let parse_escape = |(prefix, radix): (&str, u32)| {
        char::from_u32(u32::from_str_radix(text.strip_prefix(prefix)?, radix).ok()?)
    };
    let escaped = [("\\x", 16), ("\\u", 16), ("\\", 8)].into_iter().find_map(parse_escape);
    let separator = escaped.map_or_else(|| text.replace("\\t", "\t"), String::from);
    ensure!(!separator.contains('\\') || separator.len() == 1, "it is plain text, not a regular expression");
    Ok(separator)
}
