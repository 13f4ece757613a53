// SPDX-License-Identifier: GPL-2.0

//! Posting sends from the kernel.

use super::{
    ah::Ah,
    mr::Mr,
    recv::data_segment,
    work::{in_batches, Batch, Queues, Special},
    Verbs,
};
use crate::hca::Hca;
use kernel::{
    prelude::*,
    sync::{
        atomic::Relaxed,
        barrier::{dma_mb, Write},
    },
};
use kext::dma::Buffer;
use prm::{
    checked::Format,
    connectx::{FastRegisterSegment, InvalidateSegment, LsoSegment, INLINE_ALIGN as LINE},
    mad::PERMISSIVE_LID,
    packet::{self, Bth, Deth, Grh, Lrh},
    wqe::{AtomicSegment, DatagramSegment, InlineSegment, RemoteSegment, SendOpcode},
    Layout,
};
use rdma::{
    mr::Access,
    qp_attr::QpType,
    wr::{Destination, Operands, Operation, Remote, SendFlags, SendList, SendWr},
};

/// The size of a descriptor's first segment.
pub(crate) const CONTROL_SIZE: u32 = 16;
/// The longest headers of a datagram: LRH, GRH, BTH and DETH.
pub(crate) const MAX_HEADERS: usize = Lrh::SIZE + Grh::SIZE + Bth::SIZE + Deth::SIZE;
/// A descriptor's size has six bits, in 16-byte units.
const MAX_DESCRIPTOR: usize = 63 * 16;
/// In a request's Q_Key: use the queue pair's own.
const OWN_QKEY: u32 = 1 << 31;

/// What a send's first segment must say.
#[derive(Clone, Copy)]
pub(crate) struct Descriptor {
    pub(crate) opcode: SendOpcode,
    /// In 16-byte units.
    pub(crate) size: u8,
    pub(crate) fence: bool,
    /// Its LSO header reaches into a second 64-byte line.
    pub(crate) big_header: bool,
}

/// What the second half of that segment must say.
pub(crate) enum Control {
    Transport {
        solicited: bool,
        checksum: bool,
        /// It waits for all earlier requests.
        strong_order: bool,
        immediate: u32,
    },
    /// On QP0 or QP1.
    Mlx {
        vl15: bool,
        keep_slid: bool,
        sl: u8,
        dlid: u16,
    },
}

/// The part of a family that lays out sends. `counter` says which descriptor is meant.
pub(crate) trait SendHal {
    /// Makes a descriptor one that the card will not take for a request.
    fn prepare_send(&self, queues: &Queues, counter: u32) -> Result;

    /// Writes a datagram's destination.
    fn datagram(
        &self,
        _queues: &Queues,
        _counter: u32,
        out: &mut Writer<'_>,
        segment: &DatagramSegment,
    ) -> Result {
        out.put(segment)
    }

    /// Writes the headers of a packet of QP0 or QP1.
    fn headers(
        &self,
        queues: &Queues,
        counter: u32,
        out: &mut Writer<'_>,
        headers: &[u8],
    ) -> Result;

    /// The second half of a descriptor's first segment.
    fn control(&self, control: Control, signaled: bool) -> [u8; 8];

    /// Hands a descriptor to the card. It is the `first` of a batch, or follows one of the batch.
    fn publish_send(
        &self,
        queues: &Queues,
        counter: u32,
        descriptor: &Descriptor,
        first: bool,
    ) -> Result;

    fn ring_sends(&self, hca: &Hca, queues: &Queues, batch: &Batch<Descriptor>) -> Result;
}

/// Writes the segments of a descriptor.
///
/// ConnectX reads ahead, and takes a 64-byte line for valid once its first word is no longer a
/// stamp. So those words are held back until the rest is written.
pub(crate) struct Writer<'a> {
    memory: &'a Buffer,
    start: usize,
    len: usize,
    limit: usize,
    held: [[u8; 4]; MAX_DESCRIPTOR.div_ceil(LINE)],
}

impl Writer<'_> {
    /// The bytes up to the next 64-byte line.
    #[inline]
    pub(crate) fn line_room(&self) -> usize {
        LINE - self.len % LINE
    }

    /// Writes `bytes`, which end within the current line.
    #[inline(always)]
    fn piece(&mut self, bytes: &[u8]) -> Result {
        let offset = self.len;
        if bytes.len() > self.limit - offset {
            return Err(EINVAL);
        }
        self.len = (offset + bytes.len()).next_multiple_of(4);
        let held = self.held.get_mut(offset / LINE);
        let Some(held) = held.filter(|_| offset % LINE == 0) else {
            return self.memory.write(self.start + offset, bytes);
        };
        *held = core::array::from_fn(|byte| bytes.get(byte).copied().unwrap_or(0));
        let rest = bytes.get(4..).unwrap_or_default();
        self.memory.write(self.start + offset + 4, rest)
    }

    pub(crate) fn bytes(&mut self, mut bytes: &[u8]) -> Result {
        while !bytes.is_empty() {
            let (piece, rest) = bytes.split_at(bytes.len().min(self.line_room()));
            self.piece(piece)?;
            bytes = rest;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn put<L: Layout>(&mut self, segment: &L) -> Result {
        // Most segments lie within a line, and so need only stores of a known number.
        match L::SIZE <= self.line_room() {
            true => self.piece(segment.encode().as_ref()),
            false => self.bytes(segment.encode().as_ref()),
        }
    }

    /// Ends a segment of any length.
    pub(crate) fn pad(&mut self) {
        self.len = self.len.next_multiple_of(16);
    }

    /// Writes the words that were held back, and gives the size in 16-byte units.
    #[inline(always)]
    fn finish(self) -> Result<u8> {
        dma_mb(Write);
        for (line, word) in self
            .held
            .iter()
            .enumerate()
            .take(self.len.div_ceil(LINE))
            .skip(1)
            .rev()
        {
            self.memory.write(self.start + line * LINE, word)?;
        }
        Ok((self.len / 16) as u8)
    }
}

/// Writes the segments of an operation. Gives its opcode and its immediate data or key.
#[inline]
fn operation(out: &mut Writer<'_>, operation: &Operation<'_, Mr>) -> Result<(SendOpcode, u32)> {
    let mut remote = |&Remote { address, rkey }| out.put(&RemoteSegment { address, rkey });
    let swap = |values: &Operands| AtomicSegment {
        swap_add: values.swap,
        compare: values.compare_add,
    };
    Ok(match operation {
        Operation::Send(None) => (SendOpcode::SEND, 0),
        Operation::Send(Some(data)) => (SendOpcode::SEND_IMM, *data),
        Operation::SendInvalidate(key) => (SendOpcode::SEND_INVALIDATE, *key),
        Operation::Write(to, None) => remote(to).map(|()| (SendOpcode::RDMA_WRITE, 0))?,
        Operation::Write(to, Some(data)) => {
            remote(to).map(|()| (SendOpcode::RDMA_WRITE_IMM, *data))?
        }
        Operation::Read(from) => remote(from).map(|()| (SendOpcode::RDMA_READ, 0))?,
        Operation::CompareSwap(at, values, masks) => {
            remote(at)?;
            [Some(values), masks.as_ref()]
                .into_iter()
                .flatten()
                .try_for_each(|operands| out.put(&swap(operands)))?;
            (
                masks.map_or(SendOpcode::COMPARE_SWAP, |_| {
                    SendOpcode::MASKED_COMPARE_SWAP
                }),
                0,
            )
        }
        Operation::FetchAdd(at, add, mask) => {
            remote(at)?;
            out.put(&AtomicSegment {
                swap_add: *add,
                compare: mask.unwrap_or(0),
            })?;
            (
                mask.map_or(SendOpcode::FETCH_ADD, |_| SendOpcode::MASKED_FETCH_ADD),
                0,
            )
        }
        Operation::Invalidate(key) => out
            .put(&InvalidateSegment { key: *key })
            .map(|()| (SendOpcode::LOCAL_INVALIDATE, 0))?,
        Operation::Register(region) => {
            out.put(&FastRegisterSegment {
                local_read: true,
                local_write: region.access.has(Access::LOCAL_WRITE),
                remote_read: region.access.has(Access::REMOTE_READ),
                remote_write: region.access.has(Access::REMOTE_WRITE),
                atomic: region.access.has(Access::REMOTE_ATOMIC),
                key: region.key,
                page_list: region.mr.page_list()?,
                start: region.iova,
                length: region.length,
                offset: 0,
                log_page_size: region.page_size.checked_ilog2().ok_or(EINVAL)?,
            })?;
            (SendOpcode::FAST_REGISTER, 0)
        }
        Operation::Lso { header, mss } => {
            out.put(&LsoSegment {
                mss: *mss,
                header_size: header.len().try_into()?,
            })?;
            out.bytes(header)?;
            out.pad();
            (SendOpcode::LSO, 0)
        }
    })
}

/// Whether only ConnectX has `opcode`.
fn is_extension(opcode: SendOpcode) -> bool {
    use SendOpcode as O;
    !matches!(
        opcode,
        O::SEND
            | O::SEND_IMM
            | O::RDMA_WRITE
            | O::RDMA_WRITE_IMM
            | O::RDMA_READ
            | O::COMPARE_SWAP
            | O::FETCH_ADD
    )
}

impl Queues {
    /// Writes the headers that the card adds itself on other queue pairs. Gives the flags.
    fn special_headers(
        &self,
        hca: &Hca,
        (counter, out): (u32, &mut Writer<'_>),
        request: &SendWr<'_, Verbs>,
        to: &Destination<'_, Ah>,
        (own, pkey): (&mut Special, u16),
    ) -> Result<Control> {
        let (address, is_qp0) = (&to.ah.attr, self.kind == QpType::Smi);
        // A MAD has no immediate data.
        let Operation::Send(None) = request.operation else {
            return Err(EINVAL);
        };
        let vl = if is_qp0 {
            15
        } else {
            hca.port(self.port)?.lane(address.sl)
        };
        if vl == 15 && !is_qp0 {
            // The subnet manager wants this service level dropped.
            return Err(EINVAL);
        }
        let payload = request.sges.iter().try_fold(0u16, |sum, sge| {
            sum.checked_add(sge.length.try_into().ok()?)
        });
        let payload = usize::from(payload.filter(|&bytes| bytes <= 4096).ok_or(EINVAL)?);
        let transport = Bth::SIZE + Deth::SIZE + payload.next_multiple_of(4) + packet::ICRC_SIZE;
        let permissive = address.dlid == PERMISSIVE_LID;

        let (mut headers, mut len) = ([0; MAX_HEADERS], 0);
        let mut add = |bytes: &[u8]| {
            headers
                .iter_mut()
                .skip(len)
                .zip(bytes)
                .for_each(|(to, from)| *to = *from);
            len += bytes.len();
        };
        add(&Lrh {
            vl,
            version: 0,
            sl: address.sl,
            next_header: address.grh.map_or(packet::NEXT_BTH, |_| packet::NEXT_GRH),
            dlid: address.dlid,
            words: ((Lrh::SIZE + address.grh.map_or(0, |_| Grh::SIZE) + transport) / 4) as u16,
            // The card adds the port's LID to the path bits.
            slid: if permissive {
                PERMISSIVE_LID
            } else {
                to.ah.vector.path_bits.into()
            },
        }
        .encode());
        if let Some(route) = &address.grh {
            add(&Grh {
                version: packet::GRH_VERSION,
                traffic_class: route.traffic_class,
                flow_label: route.flow_label,
                payload_length: transport as u16,
                next_header: packet::GRH_NEXT_BTH,
                hop_limit: route.hop_limit,
                sgid: route.sgid,
                dgid: route.dgid,
            }
            .encode());
        }
        add(&Bth {
            opcode: packet::UD_SEND_ONLY,
            solicited: request.flags.has(SendFlags::SOLICITED),
            pad: (payload.next_multiple_of(4) - payload) as u8,
            pkey,
            qpn: to.qpn,
            psn: own.psn,
            ..Default::default()
        }
        .encode());
        add(&Deth {
            qkey: if to.qkey & OWN_QKEY != 0 {
                own.qkey
            } else {
                to.qkey
            },
            source_qpn: u32::from(!is_qp0),
        }
        .encode());
        own.psn = own.psn.wrapping_add(1);

        hca.family
            .headers(self, counter, out, headers.get(..len).ok_or(EINVAL)?)?;
        Ok(Control::Mlx {
            vl15: is_qp0,
            keep_slid: permissive,
            sl: address.sl,
            dlid: address.dlid,
        })
    }

    /// Writes all of a descriptor but the two words that hand it to the card.
    #[inline]
    fn describe(
        &self,
        hca: &Hca,
        counter: u32,
        request: &SendWr<'_, Verbs>,
        special: Option<(&mut Special, u16)>,
    ) -> Result<Descriptor> {
        let (start, connectx) = (
            self.send.at(counter) as usize,
            hca.card.format() == Format::ConnectX,
        );
        let limit = MAX_DESCRIPTOR.min(1 << self.send.shift);
        let mut out = Writer {
            memory: &self.memory,
            start,
            len: CONTROL_SIZE as usize,
            limit,
            held: Default::default(),
        };
        // InfiniHost has `signal_all` in the QP's context.
        let signaled = (self.signal_all && connectx) || request.flags.has(SendFlags::SIGNALED);

        let raw = match (&request.destination, special) {
            (Some(to), Some(special)) => {
                Some(self.special_headers(hca, (counter, &mut out), request, to, special)?)
            }
            (Some(to), None) => {
                let segment = DatagramSegment {
                    av: to.ah.vector,
                    qpn: to.qpn,
                    qkey: to.qkey,
                };
                hca.family
                    .datagram(self, counter, &mut out, &segment)
                    .map(|()| None)?
            }
            (None, _) => None,
        };
        let (opcode, immediate) = operation(&mut out, &request.operation)?;
        if is_extension(opcode) && !connectx {
            return Err(EINVAL);
        }
        let big_header = opcode == SendOpcode::LSO && out.len > 2 * LINE;
        // An entry of no bytes would be taken for one of 2 GiB.
        request
            .sges
            .iter()
            .filter(|sge| sge.length > 0)
            .try_for_each(|sge| out.put(&data_segment(sge)))?;

        if raw.is_some() {
            // Room for the checksum that the card adds.
            out.put(&InlineSegment {
                inline: true,
                byte_count: packet::ICRC_SIZE as u16,
            })?;
            out.bytes(&[0; packet::ICRC_SIZE])?;
            out.pad();
        }
        let control = raw.unwrap_or(Control::Transport {
            solicited: request.flags.has(SendFlags::SOLICITED),
            checksum: request.flags.has(SendFlags::CHECKSUM),
            strong_order: matches!(
                opcode,
                SendOpcode::FAST_REGISTER | SendOpcode::LOCAL_INVALIDATE
            ),
            immediate,
        });
        self.memory
            .write(start + 8, &hca.family.control(control, signaled))?;
        Ok(Descriptor {
            opcode,
            size: out.finish()?,
            fence: request.flags.has(SendFlags::FENCE),
            big_header,
        })
    }

    /// Whether QP0 or QP1 takes `request`, which on a stopped card decides how long clients wait.
    ///
    /// The MAD layer waits for the answer to a request even if that was flushed, and sends it again
    /// until a post fails. The CM tells its user that a connection has ended only if the first post
    /// of the DREQ succeeds, and NFS waits for that. So QP1 takes one send for each address handle:
    /// the CM makes a handle for each message, and all queries of the SA share one.
    fn takes_mad(&self, hca: &Hca, request: &SendWr<'_, Verbs>) -> bool {
        let destination = request.destination.as_ref();
        let is_first = destination.is_some_and(|to| !to.ah.has_had_mad.xchg(true, Relaxed));
        !hca.card.is_stopped() || (self.kind == QpType::Gsi && is_first)
    }

    pub(super) fn post_send(&self, hca: &Hca, requests: &mut SendList<'_, Verbs>) -> Result {
        let own = &mut *self.send_lock.lock();
        let post = |first| {
            let Some(request) = requests.next().transpose()? else {
                return Ok(None);
            };
            if self.kind.is_special() && !self.takes_mad(hca, &request) {
                return Err(EIO);
            }
            let counter = self.sends.next(request.sges.len())?;
            let pkey = match (self.kind, &request.destination) {
                (QpType::Smi, _) => Some(requests.pkey(self.port, own.pkey_index)?),
                (QpType::Gsi, Some(to)) => Some(requests.pkey(self.port, to.pkey_index)?),
                _ => None,
            };
            let descriptor =
                self.describe(hca, counter, &request, pkey.map(|pkey| (&mut *own, pkey)))?;
            self.sends.add(counter, request.id)?;
            hca.family.publish_send(self, counter, &descriptor, first)?;
            Ok(Some((counter, descriptor)))
        };
        in_batches(post, |batch| {
            hca.card
                .announce(|| hca.family.ring_sends(hca, self, batch))
        })
    }
}

/// Writes the two words at `offset`, the second of `order` only after all earlier writes.
#[inline(always)]
pub(crate) fn hand_over(memory: &Buffer, offset: u32, words: &[u8], order: [usize; 2]) -> Result {
    let write = |word: usize| {
        memory.write(
            offset as usize + word * 4,
            words.get(word * 4..word * 4 + 4).ok_or(EINVAL)?,
        )
    };
    write(order[0])?;
    dma_mb(Write);
    write(order[1])
}

/// The second half of a first segment, from its last two words.
#[inline(always)]
pub(crate) fn control_words(flags: [u8; 4], immediate: u32) -> [u8; 8] {
    ((u64::from(u32::from_be_bytes(flags)) << 32) | u64::from(immediate)).to_be_bytes()
}
