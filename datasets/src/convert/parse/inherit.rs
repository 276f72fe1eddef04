//! Gives the data of a continued run the roles and the input options of its parent.

use anyhow::{Result, bail};
use ferrofm_core::error::ErrorKind;

use crate::convert::options::{ColumnRoles, ConvertOptions};
use crate::format::schema::Schema;
use crate::input::names;

fn contains_name(names: &[String], name: &str) -> bool {
    names::find_index(names, name).is_some()
}

/// Returns `options` with the parent's options for reading files, where it has none of its own.
pub(super) fn inherit_input_options(options: &ConvertOptions) -> ConvertOptions {
    let Some(parent) = &options.parent_schema else { return options.clone() };
    let mut input_format = parent.input_format.clone();
    input_format.apply_overrides(options.input_format.clone());
    ConvertOptions {
        input_format,
        decimal_comma: options.decimal_comma || parent.decimal_comma,
        ..options.clone()
    }
}

/// Returns the declared roles, and the parent's role for each other one of `column_names` that it had.
pub(super) fn inherit_roles(options: &ConvertOptions, column_names: &[String]) -> ColumnRoles {
    let mut roles = options.roles.clone();
    let Some(parent) = &options.parent_schema else { return roles };
    let mut declared_names = roles.list_assigned_names();
    let is_free = |name: &String| contains_name(column_names, name) && !contains_name(&declared_names, name);
    let inherited = ColumnRoles::from_schema(parent);
    let used_names = inherited.list_assigned_names();
    if roles.label.is_none() {
        roles.label = inherited.label.filter(is_free);
        roles.other_labels.extend(inherited.other_labels.into_iter().filter(is_free));
    }
    roles.weight = roles.weight.or(inherited.weight.filter(is_free));
    roles.group = roles.group.or(inherited.group.filter(|name| contains_name(column_names, name)));
    roles.history.extend(inherited.history.into_iter().filter(|(name, _)| is_free(name)));
    for (own_names, parent_names) in [
        (&mut roles.numeric, inherited.numeric),
        (&mut roles.categorical, inherited.categorical),
        (&mut roles.list, inherited.list),
        (&mut roles.vector, inherited.vector),
        (&mut roles.time, inherited.time),
    ] {
        own_names.extend(parent_names.into_iter().filter(is_free));
    }

    // A daily command may go on naming a column that was dropped.
    for name in roles.ignore.extract_if(.., |name| !contains_name(column_names, name)) {
        if !contains_name(&used_names, &name) {
            tracing::warn!("option `ignore` names `{name}`, which neither the data nor the parent run has");
        }
    }
    // What is left are the columns that the parent ignored, and a label or a weight that has been replaced.
    declared_names = roles.list_assigned_names();
    declared_names.extend(roles.history.values().cloned());
    let is_unused =
        |name: &&String| contains_name(&parent.source_columns, name) && !contains_name(&declared_names, name);
    roles.ignore.extend(column_names.iter().filter(is_unused).cloned());
    roles
}

impl ColumnRoles {
    /// The columns that have a role which excludes any other.
    fn list_assigned_names(&self) -> Vec<String> {
        let lists = [
            &self.other_labels,
            &self.numeric,
            &self.categorical,
            &self.list,
            &self.vector,
            &self.time,
            &self.ignore,
        ];
        let names =
            lists.into_iter().flatten().chain(&self.label).chain(&self.weight).chain(self.history.keys());
        names.cloned().collect()
    }
}

impl Schema {
    /// The input columns that are features, and each one's role as a message names it.
    fn describe_features(&self) -> (Vec<String>, Vec<String>) {
        let attach_role = |names: &[String], role: &str| {
            Vec::from_iter(names.iter().map(|name| (name.clone(), role.to_owned())))
        };
        let histories = self
            .histories
            .iter()
            .map(|history| (history.name.clone(), format!("a history of `{}`", history.item.to_lowercase())));
        let vectors = self
            .vectors
            .iter()
            .map(|vector| (vector.name.clone(), format!("a vector of {} numbers", vector.len)));
        let times = self.times.iter().map(|time| (time.name.clone(), "a time".into()));
        let others = [
            attach_role(self.get_scalar_names(), "numeric"),
            attach_role(self.get_category_names(), "categorical"),
            attach_role(&self.lists, "a list"),
        ];
        others.into_iter().flatten().chain(histories).chain(vectors).chain(times).unzip()
    }

    pub fn has_feature(&self, name: &str) -> bool {
        contains_name(&self.describe_features().0, name)
    }

    /// Checks that a model of `parent` can continue on this schema. A feature of the parent keeps its role, unless the
    /// data has it and leaves it out, or it is one of `ignored_names`.
    pub fn check_continuation(&self, parent: &Self, ignored_names: &[String]) -> Result<()> {
        let ((names, roles), (parent_names, parent_roles)) =
            (self.describe_features(), parent.describe_features());
        let mut absent_names = Vec::new();
        for (name, parent_role) in parent_names.iter().zip(&parent_roles) {
            match names::find_index(&names, name).map(|index| &roles[index]) {
                Some(role) if role != parent_role => bail!(ErrorKind::Usage.make_error(format!(
                    "column `{name}` is {role}, but in the parent run it is {parent_role}: give it that role, or \
                     leave it out with option `ignore`"
                ))),
                None if !contains_name(&self.source_columns, name) && !contains_name(ignored_names, name) => {
                    absent_names.push(name.clone())
                }
                _ => {}
            }
        }
        if !absent_names.is_empty() {
            bail!(ErrorKind::Usage.make_error(format!(
                "the parent run has the columns {}, which the data lacks. To remove them from the model, give {}",
                names::format_names(&absent_names),
                names::format_option("ignore", &absent_names)
            )));
        }
        let [labels, parent_labels] =
            [self, parent].map(|schema| Vec::from_iter(schema.iter_labels().cloned()));
        let is_moved = |(index, name): (usize, &String)| {
            names::find_index(&parent_labels, name).is_some_and(|other| other != index)
        };
        if labels.len() != parent_labels.len() || labels.iter().enumerate().any(is_moved) {
            bail!(ErrorKind::Usage.make_error(format!(
                "the labels are {}, but those of the parent run are {}: they cannot change in number or order",
                labels.join(","),
                parent_labels.join(",")
            )));
        }
        Ok(())
    }

    /// Logs the features that this schema adds to those of `parent`, and those that it removes.
    pub(crate) fn log_changes(&self, parent: &Self) {
        let [names, parent_names] = [self, parent].map(|schema| schema.describe_features().0);
        for (change, names, other_names) in
            [("new", &names, &parent_names), ("removed", &parent_names, &names)]
        {
            let changed_names =
                Vec::from_iter(names.iter().filter(|name| !contains_name(other_names, name)).cloned());
            if !changed_names.is_empty() {
                tracing::info!("{change} columns: {}", names::format_names(&changed_names));
            }
        }
    }
}
