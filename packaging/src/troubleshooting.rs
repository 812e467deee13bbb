//! Writes `docs/troubleshooting.md`: the text of `troubleshooting-start.md`, and then every problem code.

use common::problem::{Code, CommonCode};

use crate::program::Program;

pub fn page(programs: &[Program]) -> String {
    let mut page = String::from(include_str!("../troubleshooting-start.md"));
    add_codes(&mut page, "Any daemon", &CommonCode::catalog());
    for program in programs {
        add_codes(&mut page, program.command.get_name(), &program.codes);
    }
    page
}

fn add_codes(page: &mut String, title: &str, codes: &[(&str, &str)]) {
    *page += &format!("\n### {title}\n\n| Code | What it means, and what to do |\n|---|---|\n");
    for (name, description) in codes {
        // A doc comment has several lines, and a table cell must have one.
        let description = description.split_whitespace().collect::<Vec<_>>().join(" ");
        *page += &format!("| `{name}` | {} |\n", description.replace('|', "\\|"));
    }
}
