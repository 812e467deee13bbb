//! A daemon's man page.

use std::io::{self, Write};

use clap::builder::PossibleValuesParser;
use clap::{Arg, ArgAction, Command, ValueHint};
use clap_mangen::Man;
use clap_mangen::roff::{Roff, bold, line_break, roman};
use common::interface::{Flag, Verb};

const EXIT_CODES: [(&str, &str); 4] = [
    ("0", "Done, and nothing needs attention."),
    ("1", "It could not do its job. The message names the cause."),
    ("2", "Bad usage or configuration."),
    ("3", "It did its job, and something needs a person."),
];

/// The command line again, as the generators want it.
pub fn command(verb: &Verb) -> Command {
    Command::new(verb.name.clone())
        .about(verb.about.clone())
        .visible_aliases(verb.aliases.clone())
        .disable_help_subcommand(true)
        .args(verb.flags.iter().map(argument))
        .subcommands(verb.verbs.iter().map(command))
}

fn argument(flag: &Flag) -> Arg {
    let id = flag.long.clone().or_else(|| flag.value.clone()).unwrap_or_default();
    let mut argument = Arg::new(id).short(flag.short).global(flag.global).help(flag.help.clone());
    if let Some(long) = &flag.long {
        argument = argument.long(long.clone());
    }
    let Some(value) = &flag.value else { return argument.action(ArgAction::SetTrue) };
    if !flag.choices.is_empty() {
        argument = argument.value_parser(PossibleValuesParser::new(flag.choices.clone()));
    }
    let hint = if value == "PATH" { ValueHint::AnyPath } else { ValueHint::Other };
    argument.value_name(value.clone()).value_hint(hint).default_values(flag.default.clone())
}

/// One page for all the verbs, where clap_mangen alone would make one for each.
pub fn page(daemon: &Verb) -> io::Result<Vec<u8>> {
    let (name, version) = (&daemon.name, env!("CARGO_PKG_VERSION"));
    let man = Man::new(command(daemon))
        .section("1")
        .source(format!("Relight {version}"))
        .manual("Relight");
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    man.render_name_section(&mut page)?;
    man.render_synopsis_section(&mut page)?;

    let mut roff = Roff::new();
    add_flags(roff.control("SH", ["OPTIONS"]), daemon);
    add_verbs(roff.control("SH", ["VERBS"]), name, daemon);
    roff.control("SH", ["EXIT STATUS"]);
    for (code, meaning) in EXIT_CODES {
        roff.control("TP", []).text([bold(code)]).text([roman(meaning)]);
    }
    roff.control("SH", ["FILES"]).text([roman(format!(
        "Variables are also read from /etc/relight/relight.env and then /etc/relight/{name}.env. \
         The manual is in /usr/share/doc/relight-{name}/."
    ))]);
    roff.control("SH", ["EXAMPLES"]).control("nf", []);
    for line in daemon.examples.iter().flat_map(|examples| examples.lines().skip(1)) {
        roff.text([roman(line.trim())]);
    }
    page.write_all(roff.control("fi", []).render().as_bytes())?;
    Ok(page)
}

fn add_verbs(roff: &mut Roff, path: &str, parent: &Verb) {
    for verb in &parent.verbs {
        let path = format!("{path} {}", verb.name);
        let title =
            [path.clone()].into_iter().chain(verb.aliases.clone()).collect::<Vec<_>>().join(", ");
        add_flags(roff.control("SS", [title.as_str()]).text([roman(&verb.about)]), verb);
        add_verbs(roff, &path, verb);
    }
}

fn add_flags(roff: &mut Roff, verb: &Verb) {
    for flag in &verb.flags {
        let default = flag.default.iter().map(|value| format!("Default: {value}. "));
        let facts: String =
            default.chain(flag.variable.iter().map(|name| format!("Variable: {name}."))).collect();
        roff.control("TP", []).text([bold(crate::reference::usage(flag))]);
        roff.text([roman(&flag.help), line_break(), roman(facts.trim())]);
    }
}
