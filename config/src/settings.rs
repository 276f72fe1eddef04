//! What the user requests, in layers: a preset, then a file, then single keys. Defaults fill in the rest.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result};
use ferrofm_core::error::{ErrorKind, WithKind};
use ferrofm_models::list_model_options;
use serde::Serialize;
use serde_json::Value;

use crate::config::Config;

macro_rules! include_presets {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("../presets/", $name, ".toml")))),*] };
}

/// Each preset's name and TOML.
pub const PRESETS: [(&str, &str); 9] = include_presets![
    "deepfm-small",
    "xdeepfm-small",
    "deepfm-large",
    "xdeepfm-large",
    "xdeepfm-keras",
    "deepfm-pytorch",
    "deepfm-rechub",
    "bars-deepfm",
    "bars-xdeepfm"
];

pub fn get_preset(name: &str) -> Result<&'static str> {
    let text = PRESETS.iter().find(|(preset_name, _)| *preset_name == name).map(|(_, text)| *text);
    text.ok_or_else(|| {
        make_unknown_name_error("preset", name, PRESETS.iter().map(|(preset_name, _)| *preset_name))
    })
}

/// Suggests the known name whose last component is nearest, so that a key in the wrong section is found too.
fn make_unknown_name_error<'a>(
    description: &str,
    name: &'a str,
    known_names: impl Iterator<Item = &'a str>,
) -> anyhow::Error {
    let strip_section = |key: &'a str| key.rsplit('.').next().unwrap_or(key);
    let get_distance = |key: &&'a str| {
        (strsim::osa_distance(strip_section(name), strip_section(key)), strsim::osa_distance(name, key))
    };
    let nearest = known_names.min_by_key(get_distance).unwrap_or_default();
    ErrorKind::Usage.make_error(format!("there is no {description} `{name}`; the nearest is `{nearest}`"))
}

/// Values by key, such as `train.batch`. Each has a known key and the right type.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Settings(BTreeMap<String, Value>);

impl Settings {
    pub fn set_value(&mut self, key: &str, value: impl Serialize) -> Result<()> {
        let (mut defaults, value) = (Config::default(), serde_json::to_value(value)?);
        defaults.model.options.extend(list_model_options().map(|option| (option.key.into(), option.default)));
        let known = defaults.to_settings();
        if !known.has_key(key) {
            return Err(make_unknown_name_error("setting", key, known.0.keys().map(String::as_str)));
        }
        let single_setting = Self([(key.to_owned(), value.clone())].into());
        single_setting
            .apply_to(&defaults)
            .with_context(|| format!("{key} cannot be {value}"))
            .with_kind(ErrorKind::Usage)?;
        self.0.insert(key.into(), value);
        Ok(())
    }

    pub fn add_toml(&mut self, text: &str) -> Result<()> {
        for (section, content) in text.parse::<toml::Table>().with_kind(ErrorKind::Usage)? {
            match content {
                toml::Value::Table(table) => table
                    .iter()
                    .try_for_each(|(key, value)| self.set_value(&format!("{section}.{key}"), value))?,
                value => self.set_value(&section, value)?,
            }
        }
        Ok(())
    }

    /// `KEY=VALUE`, with a TOML value. A bare word is a string.
    pub fn add_assignment(&mut self, text: &str) -> Result<()> {
        let (key, value) = text
            .split_once('=')
            .ok_or_else(|| ErrorKind::Usage.make_error(format!("`{text}` is not KEY=VALUE")))?;
        self.set_value(key.trim(), value.trim().parse().unwrap_or_else(|_| toml::Value::from(value.trim())))
    }

    pub fn has_key(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    /// `base`, overridden by these settings. The result is not yet validated.
    pub fn apply_to(&self, base: &Config) -> Result<Config> {
        let mut tree = serde_json::to_value(base)?;
        for (key, value) in &self.0 {
            *key.split('.').fold(&mut tree, |node, component| &mut node[component]) = value.clone();
        }
        Ok(serde_json::from_value(tree)?)
    }
}

impl Config {
    fn to_settings(&self) -> Settings {
        let sections: BTreeMap<String, BTreeMap<String, Value>> = serde_json::to_value(self)
            .and_then(serde_json::from_value)
            .expect("a configuration has two levels");
        let flatten_section = |(section, table): (String, BTreeMap<String, Value>)| {
            table.into_iter().map(move |(key, value)| (format!("{section}.{key}"), value))
        };
        Settings(sections.into_iter().flat_map(flatten_section).collect())
    }

    /// One phrase for each setting that differs in `requested`, starting with its key.
    pub fn list_differences(&self, requested: &Self) -> Vec<String> {
        let (stored, requested) = (self.to_settings().0, requested.to_settings().0);
        let describe_difference = |key: &String| {
            let [stored, requested] = [&stored, &requested]
                .map(|settings| settings.get(key).map_or("not set".into(), Value::to_string));
            format!("{key} is {stored} there and {requested} here")
        };
        let keys = BTreeSet::from_iter(stored.keys().chain(requested.keys()));
        keys.into_iter()
            .filter(|&key| stored.get(key) != requested.get(key))
            .map(describe_difference)
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn get_toml_error(text: &str) -> String {
        let error = Settings::default().add_toml(text).unwrap_err();
        assert_eq!(ErrorKind::from(&error), ErrorKind::Usage);
        ferrofm_core::error::format_error_chain(&error)
    }

    #[test]
    fn unknown_key_error_suggests_the_nearest_key() {
        assert!(get_toml_error("[train]\nepocs = 2").contains("the nearest is `train.epochs`"));
        assert!(get_toml_error("batch = 2").contains("the nearest is `train.batch`"));
        assert!(get_preset("deepfm-smal").unwrap_err().to_string().contains("`deepfm-small`"));
    }

    #[test]
    fn invalid_value_error_names_the_key() {
        assert!(get_toml_error("[train]\nepochs = -1").starts_with("train.epochs cannot be -1"));
        assert!(get_toml_error("[model]\nkind = \"deep\"").contains("expected one of `deepfm`"));
    }

    #[test]
    fn later_layers_override_earlier_ones() {
        let mut settings = Settings::default();
        settings.add_toml("\u{feff}[train]\r\nepochs = 2\r\nbatch = 64\r\n").unwrap();
        for assignment in ["train.epochs=3", "model.kind=dcn-v2", "model.mlp=[4, 2]", "sparse.penalty=0"] {
            settings.add_assignment(assignment).unwrap();
        }
        let config = settings.apply_to(&Config::default()).unwrap();
        assert_eq!(
            (config.train.epoch_count, config.train.batch_size, config.sparse.l2_regularization),
            (3, 64, 0.0)
        );
        assert_eq!((config.model.kind, config.model.mlp_sizes), (crate::ModelKind::DcnV2, vec![4, 2]));
    }

    #[test]
    fn every_preset_is_valid_and_round_trips_through_toml() {
        for (name, text) in PRESETS {
            let (mut preset, mut printed) = (Settings::default(), Settings::default());
            preset.add_toml(text).expect(name);
            let config = preset
                .resolve_config(crate::DefaultsContext {
                    train_row_count: 100_000,
                    positive_rate: 0.25,
                    ..Default::default()
                })
                .expect(name);
            printed.add_toml(&config.to_toml().unwrap()).unwrap();
            assert_eq!(printed.apply_to(&Config::default()).unwrap(), config);
        }
    }
}
