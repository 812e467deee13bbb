//! Reads the rules files from the disk, and chooses the rules to run on if the files have a mistake.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use common::disk::durable::missing_is_fine;
use common::disk::small_file;
use common::problem::{CommonCode, Problem};
use common::program::Context;
use common::settings::last_good::{self, Files};
use common::settings::{self, UsageError};
use common::{systemd, text};

use super::{Rules, file};
use crate::cli::Settings;

const SIZE_LIMIT: u64 = 64 << 10;
/// The name of the files' copy in [`last_good`].
const KIND: &str = "rules";

/// The `.toml` and `.conf` files as they are on the disk.
#[derive(Debug, Default, PartialEq)]
struct Sources {
    files: Files,
    unreadable: Vec<String>,
    /// StarlingX's script skipped a `.conf` file that it could not read, so that is only a warning.
    skipped: Vec<String>,
}

/// A mistake in the files is an error, except for the daemon under its unit. An unattended node still
/// needs its pods, so that daemon falls back on earlier rules, in safe mode.
pub fn load(context: &Context, settings: &Settings) -> Result<Rules, UsageError> {
    let rules_dir =
        settings.rules_dir.clone().unwrap_or_else(|| settings::folder().join("pod-recovery.d"));
    let conf_dir = settings.conf_dir.clone();
    let (sources, earlier) =
        (Sources::read(&rules_dir, &conf_dir), last_good::load("pod-recovery", KIND));
    let checked = sources.check(&earlier, settings.grace);
    match checked {
        _ if !(context.is_service && systemd::under_unit()) => checked,
        Ok(_) => checked.inspect(|_| last_good::save("pod-recovery", KIND, &sources.files)),
        Err(UsageError(mistake)) => {
            let rules = sources.fall_back(&earlier, settings.grace);
            let has_changed = move || Sources::read(&rules_dir, &conf_dir) != sources;
            context.safe_mode.enter(&context.reporter, mistake, has_changed);
            rules
        }
    }
}

impl Sources {
    fn read(rules_dir: &Path, conf_dir: &Path) -> Self {
        let mut this = Self::default();
        for (folder, extension, failures) in
            [(rules_dir, "toml", &mut this.unreadable), (conf_dir, "conf", &mut this.skipped)]
        {
            let mut note = |error: io::Error| failures.push(text::causes(&error));
            for path in list(folder, extension).map_err(&mut note).unwrap_or_default() {
                let text = read(&path).map_err(&mut note);
                this.files.extend(text.map(|text| (path.display().to_string(), text)));
            }
        }
        this
    }

    /// The rules, unless a file has a mistake. `earlier` are the last files that had none.
    fn check(&self, earlier: &Files, grace: Duration) -> Result<Rules, UsageError> {
        if let Some(why) = self.unreadable.first() {
            return Err(UsageError(why.clone()));
        }
        let has_content = |text: &String| text.contains(|c| c != '\0');
        for (path, text) in &self.files {
            if !has_content(text) && earlier.get(path).is_some_and(has_content) {
                return Err(UsageError(last_good::lost_content(path)));
            }
        }
        let mut rules = parse(&self.files, grace)?;
        rules.warnings.extend(self.skipped.iter().map(|why| {
            let message = format!("A .conf file is ignored: {why}.");
            Problem::warning(CommonCode::IgnoredSetting, "--conf-dir", message, "Fix or remove it.")
        }));
        Ok(rules)
    }

    /// The last rules that worked. If there are none, it takes the valid tables of the present files.
    fn fall_back(&self, earlier: &Files, grace: Duration) -> Result<Rules, UsageError> {
        if let Some(rules) = parse(earlier, grace).ok().filter(|_| !earlier.is_empty()) {
            return Ok(rules);
        }
        let (mut valid, mut all) = (Vec::new(), Vec::new());
        for (path, text) in &self.files {
            if file::is_conf(path) {
                valid.push((path.as_str(), text.as_str()));
            } else {
                all.extend(tables(text).into_iter().map(|table| (path, table)));
            }
        }
        // A gate is valid only once its rule is known.
        all.sort_by_key(|(_, table)| table.trim_start().starts_with("[gates"));
        for (path, table) in &all {
            valid.push((path, table));
            if file::parse(&valid, grace).is_err() {
                valid.pop();
            }
        }
        file::parse(&valid, grace)
    }
}

/// Splits TOML into its rules and gates, each with its subtables.
///
/// They are kept or dropped whole: without its mistyped `labels` line, a rule would match more pods.
fn tables(toml: &str) -> Vec<String> {
    let (mut tables, mut table, mut name) = (Vec::new(), String::new(), Vec::new());
    for line in toml.split_inclusive('\n') {
        if let Some(header) = line.trim_start().strip_prefix('[') {
            let next: Vec<_> = header.split(['.', ']']).take(2).map(str::trim).collect();
            if next != name {
                tables.push(std::mem::take(&mut table));
                name = next;
            }
        }
        table.push_str(line);
    }
    tables.push(table);
    tables
}

fn parse(files: &Files, grace: Duration) -> Result<Rules, UsageError> {
    file::parse(&Vec::from_iter(files.iter().map(|(path, text)| (&**path, &**text))), grace)
}

/// The files in `folder` with this extension, sorted by name, without an editor's dot files.
fn list(folder: &Path, extension: &str) -> io::Result<Vec<PathBuf>> {
    let mut files = Vec::new();
    for entry in missing_is_fine(fs_err::read_dir(folder))?.into_iter().flatten() {
        let entry = entry?;
        let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        let path = entry.path();
        if path.extension().is_some_and(|it| it == extension) && !is_hidden && !path.is_dir() {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

fn read(path: &Path) -> io::Result<String> {
    Ok(text::decode(&small_file::read(path, SIZE_LIMIT)?))
}

#[cfg(test)]
mod tests {
    use common::testing::check_size_limit;

    use super::*;

    const GRACE: Duration = Duration::from_secs(180);
    const GOOD: &str = "[rules.libvirt]\nenabled = false\n";

    fn written(folder: &Path, name: &str, text: &str) -> Sources {
        std::fs::write(folder.join(name), text).unwrap();
        Sources::read(folder, folder)
    }

    fn names(rules: Result<Rules, UsageError>) -> Vec<String> {
        rules.unwrap().rules.into_iter().map(|rule| rule.name).collect()
    }

    #[test]
    fn a_mistyped_or_emptied_file_is_a_mistake_and_the_last_good_rules_hold() {
        let folder = tempfile::tempdir().unwrap();
        let earlier = written(folder.path(), "my.toml", GOOD).files;
        for (damaged, words) in [
            ("[rules.libvirt]\nenabld = false", "my.toml:2"),
            ("", "my.toml has lost its content"),
            ("\0\0\0\0", "my.toml has lost its content"),
            (&"#".repeat(70_000), "larger than the limit"),
        ] {
            let sources = written(folder.path(), "my.toml", damaged);
            let mistake = sources.check(&earlier, GRACE).unwrap_err().0;
            assert!(mistake.contains(words), "{mistake}");
            assert_eq!(
                names(sources.fall_back(&earlier, GRACE)),
                ["restart-on-reboot", "unknown", "rejected"]
            );
        }
    }

    #[test]
    fn an_emptied_conf_file_is_a_mistake_and_a_removed_or_always_empty_one_is_none() {
        let folder = tempfile::tempdir().unwrap();
        let earlier = written(folder.path(), "old.conf", "namespace=shop").files;
        let emptied = written(folder.path(), "old.conf", "");
        assert!(emptied.check(&earlier, GRACE).is_err());
        assert!(emptied.check(&emptied.files, GRACE).is_ok());
        assert!(Sources::default().check(&earlier, GRACE).is_ok());
    }

    #[test]
    fn with_no_earlier_rules_the_valid_tables_hold_and_a_mistyped_one_goes_whole() {
        let folder = tempfile::tempdir().unwrap();
        let rule = |name| format!("[rules.{name}]\nnamespaces = ['shop']\nstate = 'not-ready'\n");
        let toml = [
            "[gates.sriov]\nbefore = 'last'\n",
            &rule("line"),
            "labls = { app = 'cache' }\n",
            GOOD,
            &rule("subtable"),
            "[rules.subtable.labels]\napp = cache\n",
            &rule("last"),
        ];
        let rules =
            written(folder.path(), "my.toml", &toml.concat()).fall_back(&Files::new(), GRACE);
        assert_eq!(rules.as_ref().unwrap().gates[0].before, "last");
        assert_eq!(names(rules), ["restart-on-reboot", "unknown", "rejected", "last"]);
    }

    #[test]
    fn a_file_may_have_64_kib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        check_size_limit(file.path(), b"", 64 << 10, || read(file.path())).unwrap();
    }
}
