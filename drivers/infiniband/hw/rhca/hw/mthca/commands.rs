// SPDX-License-Identifier: GPL-2.0

//! InfiniHost's dialect of the HCR, and the firmware commands that only it has.

use crate::{
    cmd::{commands, Args, Done},
    icm::{
        hcr::{Dialect, Words},
        MTT_ENTRY_SIZE,
    },
    params,
    pci::{Card, UAR_BAR},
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

/// A page that takes the HCR's words. It has no go bit to wait for, and always completes by event.
pub(super) struct DoorbellPage {
    registers: Registers,
    offsets: [usize; DOORBELL_WORDS],
}

/// Has the command doorbells, once the firmware has offered them.
pub(super) struct InfinihostHcr(pub(super) SetOnce<DoorbellPage>);

impl InfinihostHcr {
    /// Maps the command doorbells that QUERY_FW has reported. `fw_cmd_doorbell` decides on their use.
    pub(super) fn offer_doorbells(&self, card: &Card, reply: &layout::QueryFw) -> Result {
        match CommandDoorbells::new(reply, card.function.bar(UAR_BAR).size, PAGE_SIZE as u64) {
            CommandDoorbells::Absent => {}
            CommandDoorbells::CrossPage(base) => card.warn(format_args!(
                "command doorbells at {base:#x} cross a page boundary; using the HCR"
            )),
            CommandDoorbells::Present { page, words } => {
                self.0.populate(DoorbellPage {
                    registers: Registers::map(&card.function, UAR_BAR, page, PAGE_SIZE as u64)?,
                    offsets: words,
                });
            }
        }
        Ok(())
    }
}

impl Dialect for InfinihostHcr {
    const HAS_TOGGLE: bool = false;

    fn errno(status: Status) -> Error {
        match status {
            Status::DDR_MEM_ERR => ENOMEM,
            Status::BAD_PKT => EBADMSG,
            _ => EINVAL,
        }
    }

    fn bypass(&self, words: Words) -> Result<bool> {
        let is_wanted = params::FW_CMD_DOORBELL.get() != 0;
        let Some(page) = self.0.as_ref().filter(|_| is_wanted) else {
            return Ok(false);
        };
        // The page has one more word than the HCR, which is zero.
        for (word, offset) in Iterator::chain(words.into_iter(), [0]).zip(page.offsets) {
            page.registers.write32(offset, word)?;
        }
        Ok(true)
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
            assert_eq!(
                crate::icm::hcr::errno::<InfinihostHcr>(Status(status).into()),
                wanted
            );
        }
    }
}
