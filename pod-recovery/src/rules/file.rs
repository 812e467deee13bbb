//! The TOML files. Each table adds a rule or a gate, or changes the keys that it gives.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::time::Duration;

use common::settings::UsageError;
use serde::Deserialize;
use toml::Spanned;

use super::{Allowed, Gate, Method, Rule, Rules, Selector, State, When, is_namespace};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    rules: BTreeMap<Spanned<String>, RuleKeys>,
    #[serde(default)]
    gates: BTreeMap<Spanned<String>, GateKeys>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct RuleKeys {
    enabled: Option<bool>,
    namespaces: Option<Vec<Namespace>>,
    labels: Option<BTreeMap<String, String>>,
    state: Option<State>,
    when: Option<When>,
    grace: Option<Period>,
    action: Option<Method>,
    escalate: Option<Vec<Namespace>>,
    bare: Option<bool>,
    owners: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct GateKeys {
    enabled: Option<bool>,
    before: Option<String>,
    namespaces: Option<Vec<Namespace>>,
    labels: Option<BTreeMap<String, String>>,
    timeout: Option<Period>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Namespace(String);

impl TryFrom<String> for Namespace {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        if name == "*" || is_namespace(&name) {
            Ok(Self(name))
        } else {
            Err(format!("{name:?} is neither a namespace's name nor \"*\""))
        }
    }
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Period(Duration);

impl TryFrom<String> for Period {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let period = common::settings::flags::duration(&text);
        period.map(Self).map_err(|_| format!("{text:?} is no duration, such as \"30s\" or \"5m\""))
    }
}

trait Keys: Default {
    fn over(self, earlier: Self) -> Self;
}

impl Keys for RuleKeys {
    fn over(self, earlier: Self) -> Self {
        Self {
            enabled: self.enabled.or(earlier.enabled),
            namespaces: self.namespaces.or(earlier.namespaces),
            labels: self.labels.or(earlier.labels),
            state: self.state.or(earlier.state),
            when: self.when.or(earlier.when),
            grace: self.grace.or(earlier.grace),
            action: self.action.or(earlier.action),
            escalate: self.escalate.or(earlier.escalate),
            bare: self.bare.or(earlier.bare),
            owners: self.owners.or(earlier.owners),
        }
    }
}

impl Keys for GateKeys {
    fn over(self, earlier: Self) -> Self {
        Self {
            enabled: self.enabled.or(earlier.enabled),
            before: self.before.or(earlier.before),
            namespaces: self.namespaces.or(earlier.namespaces),
            labels: self.labels.or(earlier.labels),
            timeout: self.timeout.or(earlier.timeout),
        }
    }
}

struct Draft<K> {
    name: String,
    /// `FILE:LINE` of the last table with this name.
    place: String,
    keys: K,
}

/// In the order in which they were first named.
#[derive(Default)]
pub struct Drafts {
    rules: Vec<Draft<RuleKeys>>,
    gates: Vec<Draft<GateKeys>>,
}

impl Drafts {
    pub fn add(&mut self, path: &Path, text: &str) -> Result<(), UsageError> {
        let place = |offset: usize| {
            let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
            format!("{}:{line}", path.display())
        };
        let file: File = toml::from_str(text).map_err(|error| {
            let place = place(error.span().map_or(0, |span| span.start));
            UsageError(format!("{place}: {}", error.message().trim()))
        })?;
        merge(&mut self.rules, file.rules, place);
        merge(&mut self.gates, file.gates, place);
        Ok(())
    }

    pub fn finish(self, grace: Duration) -> Result<Rules, UsageError> {
        let names: BTreeSet<_> = self.rules.iter().map(|draft| draft.name.clone()).collect();
        let mut rules = Rules { rules: Vec::new(), gates: Vec::new(), grace, warnings: Vec::new() };
        for Draft { name, place, keys } in self.rules {
            let made = rule(name, keys, grace);
            rules.rules.extend(made.map_err(|problem| UsageError(format!("{place}: {problem}")))?);
        }
        for Draft { name, place, keys } in self.gates {
            let made = gate(name, keys, &names);
            rules.gates.extend(made.map_err(|problem| UsageError(format!("{place}: {problem}")))?);
        }
        Ok(rules)
    }
}

fn merge<K: Keys>(
    drafts: &mut Vec<Draft<K>>,
    tables: BTreeMap<Spanned<String>, K>,
    place: impl Fn(usize) -> String,
) {
    let mut tables: Vec<_> = tables.into_iter().collect();
    tables.sort_by_key(|(name, _)| name.span().start);
    for (name, keys) in tables {
        let (place, name) = (place(name.span().start), name.into_inner());
        match drafts.iter_mut().find(|draft| draft.name == name) {
            Some(draft) => {
                *draft = Draft { name, place, keys: keys.over(std::mem::take(&mut draft.keys)) }
            }
            None => drafts.push(Draft { name, place, keys }),
        }
    }
}

fn rule(name: String, keys: RuleKeys, grace: Duration) -> Result<Option<Rule>, String> {
    let Some((namespaces, state)) = keys.namespaces.zip(keys.state) else {
        return Err(format!(
            "there is no rule {name} to change, and a new one needs `namespaces` and `state`"
        ));
    };
    let (usual_time, usual_grace) = match state {
        State::Any => (When::Boot, Duration::ZERO),
        State::NotReady => (When::Boot, grace),
        State::Unknown => (When::Always, grace),
        State::Rejected => (When::Always, Duration::ZERO),
    };
    let rule = Rule {
        name,
        selector: selector(namespaces, keys.labels),
        state,
        when: keys.when.unwrap_or(usual_time),
        grace: keys.grace.map_or(usual_grace, |period| period.0),
        method: keys.action.unwrap_or(Method::InPlace),
        escalate: keys.escalate.map(|namespaces| selector(namespaces, None)),
        allowed: Allowed {
            bare: keys.bare.unwrap_or(false),
            owners: keys.owners.unwrap_or_default(),
        },
    };
    match (state, rule.when, &rule.selector) {
        _ if keys.enabled == Some(false) => Ok(None),
        (State::Any, When::Always, _) => {
            Err("with state = \"any\" it would restart its pods without end; set when = \"boot\""
                .into())
        }
        (State::Any, _, Selector { namespaces, labels })
            if namespaces.contains("*") && labels.is_empty() =>
        {
            Err("it would restart every pod on the node; give `labels`, or name the namespaces"
                .into())
        }
        _ => Ok(Some(rule)),
    }
}

fn gate(name: String, keys: GateKeys, rules: &BTreeSet<String>) -> Result<Option<Gate>, String> {
    let (Some(before), Some(namespaces), Some(timeout)) =
        (keys.before, keys.namespaces, keys.timeout)
    else {
        return Err(format!(
            "there is no gate {name} to change, and a new one needs `before`, `namespaces`, `labels` and `timeout`"
        ));
    };
    match selector(namespaces, keys.labels) {
        _ if keys.enabled == Some(false) => Ok(None),
        _ if !rules.contains(&before) => {
            Err(format!("`before` names {before:?}, which is no rule"))
        }
        selector if selector.labels.is_empty() => Err("a gate needs `labels`".into()),
        selector => Ok(Some(Gate { name, before, selector, timeout: timeout.0 })),
    }
}

fn selector(namespaces: Vec<Namespace>, labels: Option<BTreeMap<String, String>>) -> Selector {
    Selector {
        namespaces: namespaces.into_iter().map(|name| name.0).collect(),
        labels: labels.unwrap_or_default(),
    }
}
