//! Writes a program's man page.

use std::io::{self, Write};

use clap::Command;
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, line_break, roman};

use crate::interface::{about, default, help, usage, variable};
use crate::program::is_daemon;

const EXIT_CODES: [(&str, &str); 4] = [
    ("0", "Done, and nothing needs attention."),
    ("1", "It could not do its job. The message names the cause."),
    ("2", "Bad usage or configuration."),
    ("3", "It did its job, and something needs a person."),
];

/// Puts all the verbs on one page. clap_mangen by itself would make a page for each verb.
pub fn page(program: &Command) -> io::Result<Vec<u8>> {
    let (name, version) = (program.get_name(), env!("CARGO_PKG_VERSION"));
    let man = Man::new(program.clone().disable_help_subcommand(true))
        .section("1")
        .source(format!("Relight {version}"))
        .manual("Relight");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;

    let mut roff = Roff::new();
    add_flags(roff.control("SH", ["OPTIONS"]), program);
    add_verbs(roff.control("SH", ["VERBS"]), name, program);
    roff.control("SH", ["EXIT STATUS"]);
    for (code, meaning) in EXIT_CODES {
        roff.control("TP", []).text([bold(code)]).text([roman(meaning)]);
    }
    let files = if is_daemon(program) {
        format!(
            "Variables are also read from /etc/relight/relight.env and then /etc/relight/{name}.env. \
             The manual is in /usr/share/doc/relight-{name}/."
        )
    } else {
        format!("The manual is in /usr/share/doc/{name}/.")
    };
    roff.control("SH", ["FILES"]).text([roman(files)]);
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    let examples = program.get_after_help().map(ToString::to_string).unwrap_or_default();
    // The first line is the heading "Examples:".
    for line in examples.lines().skip(1) {
        roff.text([roman(line.trim())]);
    }
    page.write_all(roff.control("fi", []).render().as_bytes())?;
    Ok(page)
}

/// Adds a section for each verb of `parent`. `path` is the command line up to here.
fn add_verbs(roff: &mut Roff, path: &str, parent: &Command) {
    for verb in parent.get_subcommands() {
        let path = format!("{path} {}", verb.get_name());
        let title = [path.as_str()].into_iter().chain(verb.get_all_aliases()).collect::<Vec<_>>();
        add_flags(roff.control("SS", [title.join(", ").as_str()]).text([roman(about(verb))]), verb);
        add_verbs(roff, &path, verb);
    }
}

fn add_flags(roff: &mut Roff, verb: &Command) {
    for flag in verb.get_arguments() {
        let default = default(flag).map(|value| format!("Default: {value}. "));
        let variable = variable(flag).map(|name| format!("Variable: {name}."));
        let facts: String = default.into_iter().chain(variable).collect();
        roff.control("TP", []).text([bold(usage(flag))]);
        roff.text([roman(help(flag)), line_break(), roman(facts.trim())]);
    }
}
