// SPDX-License-Identifier: GPL-2.0

//! The model's rules that Linux's C drivers are known to break.

use crate::model::Violation;

/// Rule and opcode. Each entry cites the line of the C driver that breaks the rule.
const WAIVED: &[(&str, &str)] = &[];

/// Whether a C driver may commit `violation`.
pub(crate) fn covers(violation: &Violation) -> bool {
    WAIVED.contains(&(&violation.rule, &violation.opcode))
}
