// SPDX-License-Identifier: GPL-2.0

//! A run's results as JUnit XML.

use crate::runner::Outcome;
use anyhow::Result;
use quick_xml::{events::BytesText, Writer};
use std::io::Write;

pub fn write(out: impl Write, seed: u32, outcomes: &[Outcome]) -> Result<()> {
    let failures = outcomes.iter().filter(|case| case.failure.is_some());
    let mut xml = Writer::new_with_indent(out, b' ', 2);
    let suite = xml.create_element("testsuite").with_attributes([
        ("name", &*format!("rhca, seed {seed}")),
        ("tests", &outcomes.len().to_string()),
        ("failures", &failures.count().to_string()),
    ]);
    suite.write_inner_content(|xml| {
        for case in outcomes {
            let attributes = [
                ("name", &*case.name),
                ("time", &format!("{:.1}", case.seconds)),
            ];
            let element = xml.create_element("testcase").with_attributes(attributes);
            element.write_inner_content(|xml| {
                case.failure.iter().try_for_each(|failure| {
                    // XML has no way to say most control characters.
                    let text = failure.replace(|c: char| c < ' ' && c != '\n', " ");
                    let element = xml.create_element("failure");
                    element.write_text_content(BytesText::new(&text)).map(drop)
                })
            })?;
        }
        Ok(())
    })?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_counted_and_its_text_stays_text() {
        let outcomes = [None, Some("a < b\x1b".into())].map(|failure| Outcome {
            name: "s/case".into(),
            seconds: 1.0,
            failure,
        });
        let mut xml = Vec::new();
        write(&mut xml, 7, &outcomes).unwrap();
        let xml = String::from_utf8(xml).unwrap();
        for part in [r#"tests="2" failures="1""#, "<failure>a &lt; b </failure>"] {
            assert!(xml.contains(part), "{xml}");
        }
    }
}
