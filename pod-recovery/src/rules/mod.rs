//! Rules and gates: which pods are restarted, and what must be up first.

mod conf;
mod file;
mod sources;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::settings::UsageError;
use serde::{Deserialize, Serialize};

use crate::look::pod::Pod;

const DEFAULTS: &str = include_str!("../../defaults.toml");

#[derive(Debug)]
pub struct Rules {
    /// In the order in which they act.
    pub rules: Vec<Rule>,
    pub gates: Vec<Gate>,
    /// For a pod that a rule names, and that is Unknown but may not be restarted, or has yet to start.
    pub grace: Duration,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub struct Rule {
    pub name: String,
    pub selector: Selector,
    pub state: State,
    pub when: When,
    pub grace: Duration,
    pub method: Method,
    /// Where a pod is deleted if a restart in place has not helped. See [`Rule::escalates`].
    escalate: Option<Selector>,
    pub allowed: Allowed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum Method {
    /// Remove the pod's sandbox. It keeps its UID, its volumes and its place on the node.
    #[serde(rename = "restart")]
    InPlace,
    #[serde(rename = "delete")]
    Delete,
}

/// What a rule allows beyond the guards' defaults.
#[derive(Debug, Default)]
pub struct Allowed {
    /// Deleting a pod that nothing recreates.
    pub bare: bool,
    /// More kinds of controller whose pods may be restarted or deleted.
    pub owners: Vec<String>,
}

#[derive(Debug)]
pub struct Gate {
    pub name: String,
    /// The rule that waits for it.
    pub before: String,
    pub selector: Selector,
    pub timeout: Duration,
}

#[derive(Debug)]
pub struct Selector {
    /// `*` stands for all.
    namespaces: BTreeSet<String>,
    labels: BTreeMap<String, String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Any,
    Unknown,
    Rejected,
    NotReady,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum When {
    /// During the boot pass, for pods from before the boot.
    Boot,
    Always,
}

impl Rules {
    pub fn parse(
        tomls: &[(PathBuf, String)],
        confs: &[(PathBuf, String)],
        grace: Duration,
    ) -> Result<Self, UsageError> {
        let mut drafts = file::Drafts::default();
        drafts.add(Path::new("defaults.toml"), DEFAULTS)?;
        for (path, text) in tomls {
            drafts.add(path, text)?;
        }
        let mut rules = drafts.finish(grace)?;
        for (path, text) in confs {
            let names = conf::namespaces(path, text, &mut rules.warnings);
            if let Some(rule) = rules.rules.iter_mut().find(|rule| rule.name == "unknown") {
                rule.selector.namespaces.extend(names);
            }
        }
        Ok(rules)
    }

    /// The longest that the boot rules can take before they act.
    pub fn longest_wait(&self) -> Duration {
        let grace = self.rules.iter().map(|rule| rule.grace).max().unwrap_or_default();
        self.gates.iter().fold(grace, |sum, gate| sum.saturating_add(gate.timeout))
    }
}

impl Rule {
    /// Whether the pod is deleted if a restart in place has not helped. By default that is so in the
    /// namespaces that the rule names, and never through `*` alone.
    pub fn escalates(&self, pod: &Pod) -> bool {
        let is_named = self.selector.namespaces.contains(&pod.name.namespace);
        // With `any` there is no state that a restart could have failed to cure.
        self.state != State::Any && self.escalate.as_ref().map_or(is_named, |it| it.matches(pod))
    }
}

impl Selector {
    pub fn matches(&self, pod: &Pod) -> bool {
        (self.namespaces.contains("*") || self.namespaces.contains(&pod.name.namespace))
            && self.labels.iter().all(|(key, value)| pod.labels.get(key) == Some(value))
    }
}

impl State {
    pub fn holds_for(self, pod: &Pod) -> bool {
        match self {
            Self::Any => true,
            Self::Unknown => pod.unknown,
            Self::Rejected => pod.rejected.is_some(),
            Self::NotReady => pod.has_unmet_condition && !pod.finished,
        }
    }
}

/// Kubernetes' "DNS label".
fn is_namespace(name: &str) -> bool {
    name.len() <= 63 && !name.contains('.') && common::settings::flags::is_dns_name(name)
}

#[cfg(test)]
mod tests {
    use common::testing::{damaged, seeded};
    use common::text;
    use proptest::prelude::*;

    use super::*;

    const GRACE: Duration = Duration::from_secs(180);

    fn parse(toml: &str, conf: &[u8]) -> Result<Rules, UsageError> {
        Rules::parse(
            &[("my.toml".into(), toml.into())],
            &[("old.conf".into(), text::decode(conf))],
            GRACE,
        )
    }

    #[test]
    fn a_file_adds_changes_and_switches_off() {
        let toml = "[rules.zebra]\nnamespaces = ['*']\nstate = 'not-ready'\n\
                    [rules.unknown]\ngrace = '5s'\n[rules.libvirt]\nenabled = false\n\
                    [rules.ant]\nnamespaces = ['a']\nstate = 'any'\n[gates.sriov]\nenabled = false";
        let Rules { rules, gates, .. } = parse(toml, b"").unwrap();
        let seen: Vec<_> = rules.iter().map(|rule| (&*rule.name, rule.grace.as_secs())).collect();
        assert_eq!(
            seen,
            [("restart-on-reboot", 0), ("unknown", 5), ("rejected", 0), ("zebra", 180), ("ant", 0)]
        );
        assert!(rules[1].selector.namespaces.contains("openstack") && gates.is_empty());
    }

    #[test]
    fn a_mistake_names_its_file_and_line() {
        for (toml, words) in [
            ("\n[rules.unknown", "my.toml:2:"),
            ("[rules.unknown]\n\ngrase = '1s'", "my.toml:3: unknown field `grase`"),
            ("[rules.unknown]\ngrace = 'soon'", "my.toml:2:"),
            ("[rules.unknown]\nstate = 'Dead'", "my.toml:2:"),
            ("[rules.unknown]\nnamespaces = ['a b']", "my.toml:2: \"a b\""),
            ("\n[rules.unkown]\nenabled = false", "my.toml:2: there is no rule unkown"),
            ("[rules.new]\nstate = 'any'", "my.toml:1: there is no rule new"),
            ("[rules.restart-on-reboot]\nwhen = 'always'", "my.toml:1:"),
            ("[rules.restart-on-reboot]\nlabels = {}", "every pod"),
            ("[gates.sriov]\nbefore = 'nothing'", "my.toml:1:"),
            ("[rule.x]", "my.toml:1:"),
        ] {
            let error = parse(toml, b"").unwrap_err().to_string();
            assert!(error.contains(words), "{toml}: {error}");
        }
    }

    #[test]
    fn old_files_are_read_as_people_wrote_them() {
        let conf =
            b"\xef\xbb\xbfnamespace=a\r\n\r\n# namespace=no caf\xe9\n  namespace = b c,d # not\n\
                     namespace=\"e f\"\nother=g\nnamespace=\nnamespace=$(reboot) *";
        let rules = parse("", conf).unwrap();
        let names: Vec<_> = rules.rules[1].selector.namespaces.iter().collect();
        assert_eq!(names, ["*", "a", "armada", "b", "c", "d", "e", "f", "monitor", "openstack"]);
        assert!(rules.warnings.len() == 2 && rules.warnings[0].starts_with("old.conf:8:"));
    }

    #[test]
    fn a_damaged_file_is_named_or_restarts_no_pod_without_end() {
        let whole =
            b"[rules.a]\nnamespaces = ['*']\nstate = 'any'\nlabels = { a = 'b' }\ngrace = '90s'\n";
        proptest!(seeded(), |(toml in damaged(whole))| {
            match parse(&text::decode(&toml), b"") {
                Ok(rules) => for rule in rules.rules.iter().filter(|rule| rule.state == State::Any) {
                    let Selector { namespaces, labels } = &rule.selector;
                    prop_assert_eq!(rule.when, When::Boot);
                    prop_assert!(!(namespaces.contains("*") && labels.is_empty()));
                },
                Err(error) => prop_assert!(error.0.starts_with("my.toml:"), "{}", error),
            }
        });
    }

    #[test]
    fn nesting_and_vast_numbers_are_mistakes_like_any_other() {
        for toml in [
            format!("a = {}", "[".repeat(60_000)),
            format!("a = {}", "{a=".repeat(20_000)),
            format!("[{}a]", "a.".repeat(30_000)),
            "rules.unknown.grace = 1e999999999".into(),
            "rules.unknown.grace = '18446744073709551615s 1000ms'".into(),
        ] {
            assert!(parse(&toml, b"").unwrap_err().0.starts_with("my.toml:1:"), "{toml:.40}");
        }
    }

    #[test]
    fn a_damaged_old_file_adds_only_names_and_loses_no_sound_line() {
        proptest!(seeded(), |(junk in damaged(b"namespace=a,b # c\nnamespace = \"d *\"\n"))| {
            let rules = parse("", &[b"\n", &junk[..], b"\nnamespace=last"].concat()).unwrap();
            let names = &rules.rules[1].selector.namespaces;
            prop_assert!(names.contains("last") && names.iter().all(|name| name == "*" || is_namespace(name)));
        });
    }
}
