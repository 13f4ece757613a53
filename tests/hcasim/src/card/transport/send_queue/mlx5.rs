// SPDX-License-Identifier: GPL-2.0

//! Owns the fetching and parsing of mlx5's send WQEs.

use super::{Piece, Request, Segments, SendQueue, Work};
use crate::{
    card::{
        function::{mkeys::Umr, tables::Tables},
        transport::qp::{Attributes, Role},
    },
    memory::Denied,
};
use prm::{
    connectx::{SendFlags, Signaled},
    mlx5::{
        AddressVector, ControlSegment, EthernetSegment, Fence, QueueRecord, SendDoorbell,
        UmrControl, XrcSegment, CQE_ALWAYS, INLINE_HEADERS, IPOIB_PADDING, OCTWORD, SEGMENT_UNIT,
        SEND_BLOCK_SIZE, TRANSLATION_POINTER_ALIGN, UMR,
    },
    qp::{self, Service},
    wqe::{DataSegment, DatagramSegment, SendOpcode, Syndrome},
    Layout,
};

const MALFORMED: Syndrome = Syndrome::LOCAL_QP_OPERATION;

impl<'a> Segments<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8], Syndrome> {
        let (bytes, rest) = self.0.split_at_checked(len).ok_or(MALFORMED)?;
        self.0 = rest;
        Ok(bytes)
    }

    /// An Ethernet segment, and its inline headers.
    fn ethernet(&mut self) -> Result<(EthernetSegment, Vec<u8>), Syndrome> {
        let segment = EthernetSegment::decode(self.0);
        let end = INLINE_HEADERS + usize::from(segment.inline_size);
        let bytes = self.bytes(end.next_multiple_of(SEGMENT_UNIT))?;
        Ok((segment, bytes[INLINE_HEADERS..end].to_vec()))
    }

    /// An address vector, in the older families' terms.
    fn destination(&mut self, pd: u32) -> Result<DatagramSegment, Syndrome> {
        let av: AddressVector = self.next()?;
        let target = DatagramSegment {
            av: qp::AddressVector {
                pd,
                grh: av.grh,
                path_bits: av.path_bits,
                dlid: av.dlid,
                gid_index: av.gid_index,
                static_rate: av.static_rate,
                hop_limit: av.hop_limit,
                sl: av.sl,
                traffic_class: av.traffic_class,
                flow_label: av.flow_label,
                dgid: av.dgid,
                ..Default::default()
            },
            qpn: av.qpn,
            qkey: av.qkey,
        };
        // The model does not offer the compact form.
        av.extended.then_some(target).ok_or(MALFORMED)
    }
}

impl Request {
    /// Fills in `work` and `data` from the segments after the control segment.
    fn parse_mlx5(&mut self, qp: &Attributes, mut segments: Segments<'_>) -> Result<(), Syndrome> {
        use SendOpcode as Op;
        let reliable = [Service::RC, Service::XRC].contains(&qp.service);
        let connected = reliable || qp.service == Service::UC;
        if qp.service == Service::XRC && ![Op::NOP, UMR].contains(&self.opcode) {
            self.flags.remote_srq = segments.next::<XrcSegment>()?.srqn;
        }
        self.work = match (self.opcode, qp.role) {
            (Op::NOP, _) => return Ok(()),
            (UMR, Role::Plain | Role::Umr) if connected => return self.parse_umr(segments),
            (Op::SEND | Op::LSO, Role::Ethernet { .. }) => {
                let (segment, headers) = segments.ethernet()?;
                self.len = headers.len() as u64;
                self.data.push(Piece::Inline(headers));
                Work::Frame(segment)
            }
            (_, role) if !role.receives() => return Err(MALFORMED),
            (Op::SEND | Op::SEND_IMM | Op::LSO, Role::Ipoib) => {
                let target = segments.destination(qp.pd)?;
                segments.bytes(IPOIB_PADDING)?;
                let (segment, headers) = segments.ethernet()?;
                self.flags.l4_checksum = segment.l4_checksum;
                if self.opcode == Op::LSO {
                    Work::Datagram(target, Some((segment.mss, headers)))
                } else {
                    self.len = headers.len() as u64;
                    self.data.push(Piece::Inline(headers));
                    Work::Datagram(target, None)
                }
            }
            (Op::SEND | Op::SEND_IMM, _) if connected => Work::Send,
            (Op::SEND | Op::SEND_IMM, _) => Work::Datagram(segments.destination(qp.pd)?, None),
            (Op::SEND_INVALIDATE, _) if reliable => Work::Send,
            (Op::RDMA_WRITE | Op::RDMA_WRITE_IMM, _) if connected => Work::Write(segments.next()?),
            (Op::RDMA_READ, _) if reliable => Work::Read(segments.next()?),
            (Op::COMPARE_SWAP | Op::FETCH_ADD, _) if reliable => {
                Work::Atomic(segments.next()?, segments.next()?, Default::default())
            }
            _ => return Err(MALFORMED),
        };
        self.parse_data(segments)
    }

    fn parse_umr(&mut self, mut segments: Segments<'_>) -> Result<(), Syndrome> {
        let control: UmrControl = segments.next()?;
        let context = segments.next()?;
        let len = usize::from(control.octwords) * OCTWORD;
        if control.inline || len == 0 {
            self.data.push(Piece::Inline(segments.bytes(len)?.to_vec()));
        } else {
            let pointer: DataSegment = segments.next()?;
            if pointer.address % TRANSLATION_POINTER_ALIGN as u64 != 0 {
                return Err(MALFORMED);
            }
            self.data.push(Piece::Entry(pointer));
        }
        self.len = len as u64;
        self.work = Work::Umr(Box::new(Umr {
            key: self.immediate,
            control,
            context,
        }));
        Ok(())
    }
}

impl SendQueue {
    /// Takes a WQE that has been written whole to a BlueFlame register. The card runs that copy,
    /// unless it has fetched the WQE already or has earlier ones to fetch.
    pub fn push(&mut self, wqe: &[u8]) {
        if SendDoorbell::decode(wqe).index == self.consumed as u16 {
            self.pushed = Some(wqe.to_vec());
        }
    }

    /// The blocks that the doorbell record counts, and that have not been fetched.
    fn blocks_posted(&self, tables: &Tables) -> Result<u32, Denied> {
        let mut bytes = [0; QueueRecord::SIZE];
        tables.memory.read(self.record, &mut bytes)?;
        tables.recorder.note("record", "SQ", &bytes);
        let posted = QueueRecord::decode(&bytes)
            .sends
            .wrapping_sub(self.consumed as u16);
        Some(posted.into())
            .filter(|&posted| posted <= self.size())
            .ok_or(Denied)
    }

    /// The doorbell record says whether a WQE is there.
    pub(super) fn take_counted(
        &mut self,
        tables: &Tables,
        qp: &Attributes,
        qpn: u32,
    ) -> Result<Option<Request>, Denied> {
        let pushed = self.pushed.take();
        let posted = if self.rung {
            self.blocks_posted(tables)?
        } else {
            0
        };
        self.rung = posted > 0;
        if !self.rung {
            return Ok(None);
        }
        let id = self.consumed;
        let read_block = |number: usize, block: &mut [u8]| {
            let offset = self.offset(id.wrapping_add(number as u32));
            tables.read_queue(&self.buffer, offset.into(), block)
        };
        let mut bytes = match pushed {
            Some(bytes) => bytes,
            None => {
                let mut first = vec![0; SEND_BLOCK_SIZE];
                read_block(0, &mut first)?;
                first
            }
        };
        let control = ControlSegment::decode(&bytes);
        let wanted = usize::from(control.head.size) * SEGMENT_UNIT;
        let len = wanted.clamp(SEGMENT_UNIT, posted as usize * SEND_BLOCK_SIZE);
        let have = bytes.len() / SEND_BLOCK_SIZE;
        bytes.resize(len, 0);
        for (number, block) in bytes.chunks_mut(SEND_BLOCK_SIZE).enumerate().skip(have) {
            read_block(number, block)?;
        }
        self.consumed = id.wrapping_add(len.div_ceil(SEND_BLOCK_SIZE) as u32);
        record(tables, qp, control.head.opcode, &bytes);

        let mut request = Request {
            id,
            opcode: control.head.opcode,
            fence: control.fence >= Fence::FENCE,
            flags: SendFlags {
                signaled: Signaled(control.completion >= CQE_ALWAYS),
                solicited: control.solicited,
                ..Default::default()
            },
            immediate: control.immediate,
            ..Default::default()
        };
        let (head, rest) = bytes.split_at(ControlSegment::SIZE);
        request.flaw = if len != wanted {
            Some("its size is 0, or more than the doorbell record covers")
        } else if control.head.qpn != qpn {
            Some("it names another QP")
        } else if control.head.index != id as u16 {
            Some("its index is not its place in the queue")
        } else {
            None
        };
        let parsed = match request.flaw {
            Some(_) => Err(MALFORMED),
            None => request.parse_mlx5(qp, Segments(rest)),
        };
        if let Err(syndrome) = parsed {
            request.work = Work::Malformed(syndrome);
        }
        // A card is not known to fail such a WQE, so it still runs.
        if control.encode() != head || control.fence.name().is_none() {
            request
                .flaw
                .get_or_insert("its control segment has a reserved bit or fence");
        }
        Ok(Some(request))
    }
}

fn record(tables: &Tables, qp: &Attributes, opcode: SendOpcode, wqe: &[u8]) {
    if !tables.recorder.is_on() {
        return;
    }
    let service = match qp.role {
        Role::Plain | Role::Ipoib => qp.service.to_string(),
        Role::Special(number) => format!("QP{number}"),
        Role::Umr => "UMR".into(),
        Role::Ring { .. } | Role::Ethernet { .. } | Role::Unattached => "SQ".into(),
    };
    let opcode = if opcode == UMR {
        "UMR".into()
    } else {
        opcode.to_string()
    };
    tables
        .recorder
        .note("send", format_args!("{service}/{opcode}"), wqe);
}
