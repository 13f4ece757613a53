// SPDX-License-Identifier: GPL-2.0

//! Building an InfiniHost's send WQEs from the kernel's work requests.

use super::VerbsMode;
use crate::{
    hw::mthca::{Mthca, Sq, Summary},
    ib::{
        datapath::{put_gather_list, put_operation},
        verbs::{datagram_segment, MadHeaders, SendRequest, SendVerbs},
    },
    prelude::*,
    queue::{flags_and_immediate, WqeWriter},
};
use prm::{infinihost as hw, wqe::DataSegment};
use rdma::wr::SendFlags;

impl<M: VerbsMode> SendVerbs for Mthca<M> {
    /// `signal_all` is unused: an InfiniHost takes it from the QP's context.
    #[inline]
    fn write_wqe(
        sq: &Sq<M>,
        counter: u32,
        request: &SendRequest<'_, Self>,
        mad: Option<&MadHeaders>,
        _signal_all: bool,
    ) -> Result<Summary> {
        let mut out = WqeWriter::new(&sq.memory, &sq.layout, counter);
        let has = |flag| request.flags.has(flag);
        match (mad.map(|mad| mad.packed.bytes()), &request.destination) {
            (Some(headers), _) => out.put(&DataSegment {
                inline: false,
                byte_count: headers.len().try_into()?,
                lkey: sq.lkey,
                address: sq.fill_annex(counter, headers)?,
            })?,
            (None, Some(to)) => M::put_destination(sq, counter, &mut out, &datagram_segment(to))?,
            (None, None) => {}
        }
        let (opcode, immediate) = put_operation(&mut out, &request.operation)?;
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
        Ok(Summary {
            opcode,
            size: out.finish(flags)?,
            fence: has(SendFlags::FENCE),
        })
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mthca_wqe)]
mod tests {
    use super::*;
    use crate::{
        hw::mthca::Tavor,
        ib::datapath::segments::tests::{request, words, LAYOUT, REMOTE, SGES},
        queue::send::SendQueue,
    };
    use kernel::sync::Arc;
    use kext::dma::Buffer;
    use rdma::wr::Operation;

    fn post(counter: u32, request: &SendRequest<'_, Mthca<Tavor>>) -> Result<Arc<Buffer>> {
        let sq = Sq::<Tavor> {
            qpn: 0x48,
            memory: Arc::new(Buffer::for_test(LAYOUT.size() as usize)?, GFP_KERNEL)?,
            lkey: 0x55,
            layout: LAYOUT,
            annexes: Default::default(),
            record: (),
        };
        sq.clear()?;
        sq.publish(
            counter,
            &Mthca::write_wqe(&sq, counter, request, None, false)?,
            true,
        )?;
        Ok(sq.memory)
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
