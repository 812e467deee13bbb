//! `docs/reference.md`.

use common::interface::{Flag, Verb};

pub fn page(daemons: &[Verb]) -> String {
    let mut page = String::from(
        "# Reference\n\n\
         Every verb, flag and variable. `make reference` writes this page from the executables, and a test\n\
         fails if it differs from them. [Settings and output](settings.md) says how they combine.\n",
    );
    for daemon in daemons {
        page += &format!("\n## {}\n\n{}.\n", daemon.name, daemon.about);
        add_flags(&mut page, daemon);
        add_verbs(&mut page, &daemon.name, daemon);
    }
    page
}

/// Such as `-o, --output FORMAT`.
pub fn usage(flag: &Flag) -> String {
    let short = flag.short.map(|short| format!("-{short},"));
    let long = flag.long.as_ref().map(|long| format!("--{long}"));
    [short, long, flag.value.clone()].into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn add_verbs(page: &mut String, path: &str, parent: &Verb) {
    for verb in &parent.verbs {
        let path = format!("{path} {}", verb.name);
        let aliases: String = verb.aliases.iter().map(|alias| format!(", `{alias}`")).collect();
        *page += &format!("\n### `{path}`{aliases}\n\n{}.\n", verb.about);
        add_flags(page, verb);
        add_verbs(page, &path, verb);
    }
}

fn add_flags(page: &mut String, verb: &Verb) {
    if !verb.flags.is_empty() {
        *page += "\n| Flag | Variable | Default | Meaning |\n|---|---|---|---|\n";
    }
    let code =
        |text: &Option<String>| text.as_ref().map(|text| format!("`{text}`")).unwrap_or_default();
    for flag in &verb.flags {
        let choices = if flag.choices.is_empty() {
            String::new()
        } else {
            format!(": {}", flag.choices.join(", "))
        };
        let (variable, default) = (code(&flag.variable), code(&flag.default));
        *page +=
            &format!("| `{}` | {variable} | {default} | {}{choices} |\n", usage(flag), flag.help);
    }
}
