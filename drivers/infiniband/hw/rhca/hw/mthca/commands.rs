// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's command transport, and the firmware commands that only it has.

use crate::{
    cmd::{
        commands, unless_stopped, Args, Cause, Code, Done, Mailboxes, Message, Outcome, Ticket,
        Transport,
    },
    icm::{
        hcr::{self, Hcr},
        MTT_ENTRY_SIZE,
    },
    params,
    pci::{CardState, UAR_BAR},
    prelude::*,
};
use kernel::sync::SetOnce;
use kext::io::Registers;
use prm::{
    checked::CommandDoorbells,
    cmd::{self, Opcode, Status, DOORBELL_WORDS},
    infinihost as layout,
};

commands! {
    SysEn {} = SYS_EN -> Done;
    /// `ib_mthca` sends it to undo ENABLE_LAM too, in place of DISABLE_LAM, and ignores the status.
    SysDis {} = SYS_DIS [Expected] -> Done;
    EnableLam {} = ENABLE_LAM -> layout::QueryDdr;
    QueryDdr {} = QUERY_DDR -> layout::QueryDdr;
    InitIb { port: u8, limits: layout::InitIb } = INIT_IB on port -> Done, |c, inbox| {
        Args::with_mailbox(inbox, &c.limits, c.port)?
    };
    /// The firmware writes MTT entries in pairs, so an odd one is followed by an absent one.
    WriteMtt<'a> { address: u64, entries: &'a [u8] } = WRITE_MTT -> Done, |c, inbox| {
        inbox.put(&cmd::WriteMtt { address: c.address })?;
        inbox.bytes(c.entries)?;
        Args::about(u32::try_from((c.entries.len() / MTT_ENTRY_SIZE).next_multiple_of(2))?)
    };
}

fn errno(status: Code) -> Error {
    hcr::errno(status, |status| match status {
        Status::DDR_MEM_ERR => ENOMEM,
        Status::BAD_PKT => EBADMSG,
        _ => EINVAL,
    })
}

/// A page that takes the HCR's words. It has no go bit to wait for, and always completes by event.
struct DoorbellPage {
    registers: Registers,
    offsets: [usize; DOORBELL_WORDS],
}

/// The HCR, with no toggle bit, and the command doorbells if the firmware has them.
pub(super) struct HcrTransport {
    hcr: Hcr<false>,
    doorbells: SetOnce<DoorbellPage>,
}

impl HcrTransport {
    pub(super) fn new(state: &Arc<CardState>) -> Self {
        Self {
            hcr: Hcr::new(state),
            doorbells: SetOnce::new(),
        }
    }

    /// Maps the command doorbells that QUERY_FW has reported. `fw_cmd_doorbell` decides on their use.
    pub(super) fn offer_doorbells(&self, doorbells: CommandDoorbells) -> Result {
        let card = &self.hcr.state.card;
        match doorbells {
            CommandDoorbells::Absent => {}
            CommandDoorbells::CrossPage(base) => card.warn(format_args!(
                "command doorbells at {base:#x} cross a page boundary; using the HCR"
            )),
            CommandDoorbells::Present { page, words } => {
                self.doorbells.populate(DoorbellPage {
                    registers: Registers::map(&card.function, UAR_BAR, page, PAGE_SIZE as u64)?,
                    offsets: words,
                });
            }
        }
        Ok(())
    }
}

impl Transport for HcrTransport {
    fn post(&self, message: &Message, _: &Mailboxes, ticket: Ticket) -> Result<(), Cause> {
        let is_wanted = ticket.by_event && params::FW_CMD_DOORBELL.get() != 0;
        let Some(page) = self.doorbells.as_ref().filter(|_| is_wanted) else {
            return self.hcr.post(message, ticket);
        };
        // The page has one more word than the HCR, which is zero.
        let words = Iterator::chain(hcr::words(message, ticket, false).into_iter(), [0]);
        let mut writes = page.offsets.iter().zip(words);
        unless_stopped(&self.hcr.state, || {
            writes.try_for_each(|(&offset, word)| page.registers.write32(offset, word))
        })
    }

    fn poll(&self, message: &Message, _: Ticket) -> Result<Option<Outcome>, Cause> {
        self.hcr.poll(message)
    }

    fn errno(&self, status: Code) -> Error {
        errno(status)
    }

    fn is_dumped(&self, opcode: Code) -> bool {
        hcr::is_dumped(opcode)
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mthca_status)]
mod tests {
    use super::*;

    #[test]
    fn each_status_has_the_errno_of_ib_mthca() {
        for status in 1..=u8::MAX {
            let wanted = match status {
                0x01 => EIO,
                0x02 => EPERM,
                0x04 => ENXIO,
                0x05 | 0x09 | 0x0a => EBADF,
                0x06 | 0x21 => EBUSY,
                0x07 | 0x08 | 0x40 => ENOMEM,
                0x0b | 0x20 => EFAULT,
                0x22 => EAGAIN,
                0x30 => EBADMSG,
                _ => EINVAL,
            };
            assert_eq!(errno(Status(status).into()), wanted);
        }
    }
}
