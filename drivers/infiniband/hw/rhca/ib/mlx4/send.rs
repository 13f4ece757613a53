// SPDX-License-Identifier: GPL-2.0

//! Building a ConnectX's send WQEs from the kernel's work requests.

use super::{mr::page_list, roce};
use crate::{
    hw::mlx4::{put_inline, Mlx4, Sq, Summary, Writer},
    ib::{
        datapath::{put_atomic, put_gather_list, put_operation, Action},
        verbs::{datagram_segment, MadHeaders, Mr, SendRequest, SendVerbs},
    },
    prelude::*,
    queue::{flags_and_immediate, SendSlot, WQE_UNIT},
};
use prm::{
    connectx::{
        self as hw, FastRegisterSegment, InvalidateSegment, LsoSegment, MlxFlags, Signaled,
    },
    wqe::{AtomicSegment, DataSegment, SendOpcode},
};
use rdma::{
    mr::Access,
    roce::EthernetRoute,
    wr::{Operation, Registration, SendFlags},
};

/// An LSO segment that reaches past the first two lines of its WQE must be marked.
const SHORT_LSO_SIZE: usize = 2 * hw::INLINE_ALIGN;

/// These must wait for the WQEs before them.
const KEY_CHANGES: [SendOpcode; 2] = [SendOpcode::FAST_REGISTER, SendOpcode::LOCAL_INVALIDATE];

#[inline(always)]
fn fast_register_segment(region: &Registration<'_, Mr<Mlx4>>) -> Result<FastRegisterSegment> {
    Ok(FastRegisterSegment {
        local_read: true,
        local_write: region.access.has(Access::LOCAL_WRITE),
        remote_read: region.access.has(Access::REMOTE_READ),
        remote_write: region.access.has(Access::REMOTE_WRITE),
        atomic: region.access.has(Access::REMOTE_ATOMIC),
        key: region.key,
        page_list: page_list(region.mr)?.address,
        start: region.iova,
        length: region.length,
        offset: 0,
        log_page_size: region.page_size.checked_ilog2().ok_or(EINVAL)?,
    })
}

/// Fails unless `size` more bytes and the gather list fit. A request that failed half-way would leave lines
/// without their stamps.
#[inline(always)]
fn check_room(out: &Writer<'_>, size: usize, request: &SendRequest<'_, Mlx4>) -> Result {
    let list = request.sges.count() as usize * DataSegment::SIZE;
    out.has_room(size + list).then_some(()).ok_or(EINVAL)
}

/// As [`put_operation`], with the operations that only ConnectX has.
#[inline(always)]
fn put_any_operation(
    out: &mut Writer<'_>,
    request: &SendRequest<'_, Mlx4>,
    action: &mut Action,
) -> Result {
    let operation = &request.operation;
    action.opcode = match operation {
        Operation::SendInvalidate(key) => {
            action.immediate = *key;
            SendOpcode::SEND_INVALIDATE
        }
        Operation::CompareSwap(at, values, Some(masks)) => {
            put_atomic(out, at, values.swap, values.compare_add)?;
            out.put(&AtomicSegment {
                swap_add: masks.swap,
                compare: masks.compare_add,
            })?;
            SendOpcode::MASKED_COMPARE_SWAP
        }
        Operation::FetchAdd(at, add, Some(mask)) => {
            put_atomic(out, at, *add, *mask)?;
            SendOpcode::MASKED_FETCH_ADD
        }
        Operation::Invalidate(key) => {
            out.put(&InvalidateSegment { key: *key })?;
            SendOpcode::LOCAL_INVALIDATE
        }
        Operation::Register(region) => {
            out.put(&fast_register_segment(region)?)?;
            SendOpcode::FAST_REGISTER
        }
        Operation::Lso { header, mss } => {
            let size = (LsoSegment::SIZE + header.len()).next_multiple_of(WQE_UNIT as usize);
            check_room(out, size, request)?;
            out.put(&LsoSegment {
                mss: *mss,
                header_size: header.len().try_into()?,
            })?;
            out.end_segment(header)?;
            SendOpcode::LSO
        }
        _ => return put_operation(out, operation, action),
    };
    Ok(())
}

/// The last two words of the control segment of a MAD over RoCE, which repeat its destination.
fn roce_mad_flags(signaled: Signaled, route: &EthernetRoute) -> [u8; MlxFlags::SIZE] {
    let [a, b, c, d, e, f] = route.destination;
    let mut control = [0; hw::SendDestination::SIZE];
    let force_loopback = route.source == route.destination;
    let flags = MlxFlags {
        signaled,
        force_loopback,
        ..Default::default()
    };
    flags.encode_into(&mut control[hw::SendDestination::SIZE - MlxFlags::SIZE..]);
    hw::SendDestination {
        mac_high: u16::from_be_bytes([a, b]),
        mac_low: u32::from_be_bytes([c, d, e, f]),
    }
    .encode_into(&mut control);
    let [_, _, _, _, _, _, _, _, words @ ..] = control;
    words
}

impl SendVerbs for Mlx4 {
    #[inline(always)]
    fn write_wqe(
        _: &Sq,
        (_, slot): (u32, SendSlot<'_>),
        request: &SendRequest<'_, Self>,
        mad: Option<&MadHeaders>,
        signal_all: bool,
        summary: &mut Summary,
    ) -> Result {
        let mut out = Writer::new(slot, Default::default());
        let has = |flag| request.flags.has(flag);
        match (mad, &request.destination) {
            (Some(mad), _) => put_inline(&mut out, mad.packed.bytes())?,
            (None, Some(to)) => out.bytes(&to.ah.address.with(&datagram_segment(to)))?,
            (None, None) => {}
        }
        let mut action = Action::default();
        put_any_operation(&mut out, request, &mut action)?;
        let Action { opcode, immediate } = action;
        let big_lso_header = opcode == SendOpcode::LSO && out.size() > SHORT_LSO_SIZE;
        if request.sges.count() > 1 {
            check_room(&out, 0, request)?;
        }
        put_gather_list(&mut out, request.sges, mad.is_some())?;

        let signaled = Signaled(signal_all || has(SendFlags::SIGNALED));
        let mut priority_tag = 0;
        let flags = match mad.zip(request.destination.as_ref()) {
            Some((mad, to)) => match &to.ah.attr.ethernet {
                Some(route) => {
                    priority_tag = roce::priority_tag(&to.ah.attr);
                    roce_mad_flags(signaled, route)
                }
                None => MlxFlags {
                    signaled,
                    route: mad.route,
                    force_loopback: false,
                }
                .encode(),
            },
            None => {
                let flags = hw::SendFlags {
                    signaled,
                    solicited: has(SendFlags::SOLICITED),
                    ip_checksum: has(SendFlags::CHECKSUM),
                    l4_checksum: has(SendFlags::CHECKSUM),
                    strong_order: KEY_CHANGES.contains(&opcode),
                    ..Default::default()
                };
                flags_and_immediate(flags.encode(), immediate)
            }
        };
        *summary = Summary {
            opcode,
            size: out.finish(flags)? as u8,
            fence: has(SendFlags::FENCE),
            big_lso_header,
            priority_tag,
        };
        Ok(())
    }
}

#[cfg(kunit)]
#[kunit_tests(rhca_mlx4_wqe)]
mod tests {
    use super::*;
    use crate::{
        ib::datapath::segments::tests::{request, words, LAYOUT, REMOTE, SGES},
        queue::{SendQueue, WqLayout},
    };
    use kernel::sync::Arc;
    use kext::dma::Buffer;
    use rdma::wr::Sge;

    fn post(counter: u32, request: &SendRequest<'_, Mlx4>) -> Result<Arc<Buffer>> {
        let memory = Arc::new(Buffer::for_test(LAYOUT.size() as usize)?, GFP_KERNEL)?;
        let sq = Sq::new(0x48, &memory, &LAYOUT)?;
        sq.clear()?;
        let slot = sq.slot(counter);
        let mut wqe = Summary::default();
        Mlx4::write_wqe(&sq, (counter, slot), request, None, false, &mut wqe)?;
        sq.publish(slot, counter, &wqe, true)?;
        Ok(memory)
    }

    #[test]
    fn a_write_has_these_words_and_replaces_the_stamp() -> Result {
        let memory = post(1, &request(Operation::Write(REMOTE, Some(0xfeed)), &SGES))?;
        assert_eq!(words(&memory, 128)?, [0x09, 0x45, 0x0c, 0xfeed]);
        assert_eq!(words(&memory, 144)?, [0x11, 0x2222, 0x33, 0]);
        assert_eq!(words(&memory, 160)?, [1, 0xa, 0, 0x100]);
        assert_eq!(words(&memory, 176)?, [2, 0xb, 0, 0x200]);
        assert_eq!(words(&memory, 192)?, [3, 0xc, 0, 0x300]);
        assert_eq!(words(&memory, 256)?, [0x8000_0000, 0, 0, 0]);
        assert_eq!(words(&memory, 320)?, [0xffff_ffff, 0, 0, 0]);
        Ok(())
    }

    #[test]
    fn the_second_pass_sets_the_owner_bit() -> Result {
        let memory = post(LAYOUT.count, &request(Operation::Invalidate(0x77), &[]))?;
        assert_eq!(words(&memory, 0)?, [0x8000_001b, 0x43, 0x8c, 0]);
        assert_eq!(words(&memory, 16)?, [0, 0, 0x77, 0]);
        Ok(())
    }

    #[test]
    fn a_request_that_is_too_long_leaves_every_stamp() -> Result {
        let layout = WqLayout { shift: 8, ..LAYOUT };
        let memory = Arc::new(Buffer::for_test(layout.size() as usize)?, GFP_KERNEL)?;
        let sq = Sq::new(0x48, &memory, &layout)?;
        sq.clear()?;
        let sges: [_; 14] = core::array::from_fn(|_| Sge {
            address: 1,
            length: 2,
            lkey: 3,
        });
        let atomic = request(Operation::FetchAdd(REMOTE, 5, None), &sges);
        let written = Mlx4::write_wqe(
            &sq,
            (0, sq.slot(0)),
            &atomic,
            None,
            false,
            &mut Summary::default(),
        );
        assert_eq!(written, Err(EINVAL));
        for line in [64, 128, 192] {
            assert_eq!(words(&memory, line)?[0], hw::STAMP);
        }
        Ok(())
    }

    #[test]
    fn an_lso_header_that_overflows_the_wqe_is_refused() {
        let lso = |header| request(Operation::Lso { header, mss: 1460 }, &[]);
        assert!(post(0, &lso(&[0; 108])).is_ok());
        assert_eq!(post(0, &lso(&[0; 109])).err(), Some(EINVAL));
    }
}
