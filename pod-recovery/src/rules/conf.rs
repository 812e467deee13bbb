//! The `.conf` files of the k8s-pod-recovery script.

use std::path::Path;

use super::is_namespace;

/// The names on the `namespace=` lines. As in the script, nothing else in a file is an error.
pub fn namespaces(path: &Path, text: &str, warnings: &mut Vec<String>) -> Vec<String> {
    let mut names = Vec::new();
    for (number, line) in (1_u32..).zip(text.lines()) {
        let setting = line.split('#').next().and_then(|line| line.split_once('='));
        let Some((_, value)) = setting.filter(|(key, _)| key.trim() == "namespace") else {
            continue;
        };
        let words = value.split(|c: char| c.is_whitespace() || ",\"'".contains(c));
        for name in words.filter(|word| !word.is_empty()) {
            if is_namespace(name) {
                names.push(name.to_owned());
            } else {
                warnings.push(format!(
                    "{}:{number}: ignoring {name:?}, which is no namespace's name",
                    path.display()
                ));
            }
        }
    }
    names
}
