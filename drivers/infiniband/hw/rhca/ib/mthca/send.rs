// SPDX-License-Identifier: GPL-2.0

//! Building an InfiniHost's send WQEs from the kernel's work requests.

use super::VerbsMode;
use crate::{
    hw::mthca::{Mthca, Sq, Summary},
    ib::{
        datapath::{put_gather_list, put_operation, Action},
        verbs::{datagram_segment, MadHeaders, SendRequest, SendVerbs},
    },
    prelude::*,
    queue::{flags_and_immediate, SendSlot, WqeWriter},
};
use prm::{infinihost as hw, wqe::DataSegment};
use rdma::wr::SendFlags;

impl<M: VerbsMode> SendVerbs for Mthca<M> {
    /// `signal_all` is unused: an InfiniHost takes it from the QP's context.
    #[inline(always)]
    fn write_wqe(
        sq: &Sq<M>,
        (counter, slot): (u32, SendSlot<'_>),
        request: &SendRequest<'_, Self>,
        mad: Option<&MadHeaders>,
        _signal_all: bool,
        summary: &mut Summary,
    ) -> Result {
        let mut out = WqeWriter::new(slot, ());
        let has = |flag| request.flags.has(flag);
        match (mad.map(|mad| mad.packed.bytes()), &request.destination) {
            (Some(headers), _) => out.put(&DataSegment {
                inline: false,
                byte_count: headers.len().try_into()?,
                lkey: sq.lkey,
                address: sq.fill_annex(counter, headers)?,
            })?,
            (None, Some(to)) => {
                M::put_destination(sq, counter, &mut out, &to.ah.address, &datagram_segment(to))?
            }
            (None, None) => {}
        }
        let mut action = Action::default();
        put_operation(&mut out, &request.operation, &mut action)?;
        let Action { opcode, immediate } = action;
        put_gather_list(&mut out, request.sges, mad.is_some())?;

        let signaled = has(SendFlags::SIGNALED);
        let flags = match mad {
            Some(&MadHeaders { route, .. }) => hw::MlxFlags { route, signaled }.encode(),
            None => {
                let flags = hw::SendFlags {
                    signaled,
                    solicited: has(SendFlags::SOLICITED),
                    ip_checksum: has(SendFlags::CHECKSUM),
                    l4_checksum: has(SendFlags::CHECKSUM),
                    always1: true,
                };
                flags_and_immediate(flags.encode(), immediate)
            }
        };
        *summary = Summary {
            opcode,
            size: out.finish(flags)? as u8,
            fence: has(SendFlags::FENCE),
        };
        Ok(())
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mthca_wqe)]
mod tests {
    use super::*;
    use crate::{
        hw::mthca::Tavor,
        ib::datapath::segments::tests::{request, words, LAYOUT, REMOTE, SGES},
        queue::{SendQueue, WqLayout},
    };
    use kernel::sync::Arc;
    use kext::dma::Buffer;
    use rdma::wr::Operation;

    fn post(counter: u32, request: &SendRequest<'_, Mthca<Tavor>>) -> Result<Arc<Buffer>> {
        let memory = Arc::new(Buffer::for_test(LAYOUT.size() as usize)?, GFP_KERNEL)?;
        let sq = Sq::<Tavor> {
            qpn: 0x48,
            slots: LAYOUT.slots(&memory)?,
            lkey: 0x55,
            layout: LAYOUT,
            annexes: WqLayout::default().slots(&memory)?,
            record: (),
        };
        sq.clear()?;
        let slot = sq.slot(counter);
        let mut wqe = Summary::default();
        Mthca::write_wqe(&sq, (counter, slot), request, None, false, &mut wqe)?;
        sq.publish(slot, counter, &wqe, true)?;
        Ok(memory)
    }

    #[test]
    fn a_write_has_these_words_and_is_linked_from_the_wqe_before() -> Result {
        let memory = post(1, &request(Operation::Write(REMOTE, Some(0xfeed)), &SGES))?;
        assert_eq!(words(&memory, 0)?, [0x89, 0xc5, 0, 0]);
        assert_eq!(words(&memory, 128)?, [0, 0, 0x09, 0xfeed]);
        assert_eq!(words(&memory, 144)?, [0x11, 0x2222, 0x33, 0]);
        assert_eq!(words(&memory, 160)?, [1, 0xa, 0, 0x100]);
        assert_eq!(words(&memory, 192)?, [3, 0xc, 0, 0x300]);
        Ok(())
    }

    #[test]
    fn the_first_wqe_is_linked_from_the_last() -> Result {
        let memory = post(
            LAYOUT.count,
            &request(Operation::FetchAdd(REMOTE, 5, None), &[]),
        )?;
        assert_eq!(
            words(&memory, LAYOUT.size() as usize - 128)?,
            [0x12, 0xc3, 0, 0]
        );
        assert_eq!(words(&memory, 32)?, [0, 5, 0, 0]);
        Ok(())
    }

    #[test]
    fn an_operation_that_only_connectx_has_is_refused() {
        let masked = Operation::FetchAdd(REMOTE, 5, Some(1));
        for operation in [
            masked,
            Operation::Invalidate(1),
            Operation::SendInvalidate(1),
        ] {
            assert_eq!(post(0, &request(operation, &[])).err(), Some(EINVAL));
        }
    }
}
