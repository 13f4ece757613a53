// SPDX-License-Identifier: GPL-2.0

//! InfiniBand packets. [`roce`] puts them in Ethernet frames.

mod roce;

pub use roce::{Parts, Roce};

use prm::{
    packet::{
        Aeth, AtomicEth, Bth, Deth, Grh, Lrh, Reth, GRH_NEXT_BTH, GRH_VERSION, ICRC_SIZE, NEXT_BTH,
        NEXT_GRH,
    },
    qp::Service,
    Layout,
};

pub const PSN_MASK: u32 = 0xff_ffff;
pub const FIRST_MULTICAST_LID: u16 = 0xc000;
pub const MULTICAST_QPN: u32 = 0xff_ffff;
pub const MANAGEMENT_VL: u8 = 15;
pub const DEFAULT_PKEY: u16 = 0xffff;

/// The kinds of [`Aeth`].
pub const ACK: u8 = 0;
pub const RNR_NAK: u8 = 1;
pub const NAK: u8 = 3;

/// A NAK's code.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Nak {
    Sequence,
    InvalidRequest,
    RemoteAccess,
    RemoteOperation,
}

impl Nak {
    pub fn from_code(code: u8) -> Option<Self> {
        [
            Self::Sequence,
            Self::InvalidRequest,
            Self::RemoteAccess,
            Self::RemoteOperation,
        ]
        .get(usize::from(code))
        .copied()
    }
}

/// Where a packet lies in its message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Position {
    pub first: bool,
    pub last: bool,
}

impl Position {
    pub const FIRST: Self = Self {
        first: true,
        last: false,
    };
    pub const MIDDLE: Self = Self {
        first: false,
        last: false,
    };
    pub const LAST: Self = Self {
        first: false,
        last: true,
    };
    pub const ONLY: Self = Self {
        first: true,
        last: true,
    };
}

/// What the last packet of a send or write carries besides data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    None,
    Immediate,
    Invalidate,
}

/// The low five bits of a BTH opcode.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Send(Position, Extra),
    Write(Position, Extra),
    ReadRequest,
    ReadResponse(Position),
    Ack,
    AtomicAck,
    CompareSwap,
    FetchAdd,
    /// Mellanox's masked atomics. Their opcodes are not published, so these take reserved ones, and
    /// carry their masks as payload.
    MaskedCompareSwap,
    MaskedFetchAdd,
}

const OPERATIONS: [(u8, Operation); 25] = {
    use {Operation::*, Position as P};
    [
        (0x00, Send(P::FIRST, Extra::None)),
        (0x01, Send(P::MIDDLE, Extra::None)),
        (0x02, Send(P::LAST, Extra::None)),
        (0x03, Send(P::LAST, Extra::Immediate)),
        (0x04, Send(P::ONLY, Extra::None)),
        (0x05, Send(P::ONLY, Extra::Immediate)),
        (0x06, Write(P::FIRST, Extra::None)),
        (0x07, Write(P::MIDDLE, Extra::None)),
        (0x08, Write(P::LAST, Extra::None)),
        (0x09, Write(P::LAST, Extra::Immediate)),
        (0x0a, Write(P::ONLY, Extra::None)),
        (0x0b, Write(P::ONLY, Extra::Immediate)),
        (0x0c, ReadRequest),
        (0x0d, ReadResponse(P::FIRST)),
        (0x0e, ReadResponse(P::MIDDLE)),
        (0x0f, ReadResponse(P::LAST)),
        (0x10, ReadResponse(P::ONLY)),
        (0x11, Ack),
        (0x12, AtomicAck),
        (0x13, CompareSwap),
        (0x14, FetchAdd),
        (0x16, Send(P::LAST, Extra::Invalidate)),
        (0x17, Send(P::ONLY, Extra::Invalidate)),
        (0x1e, MaskedCompareSwap),
        (0x1f, MaskedFetchAdd),
    ]
};

impl Operation {
    pub fn from_opcode(opcode: u8) -> Option<Self> {
        OPERATIONS
            .iter()
            .find(|(code, _)| *code == opcode & 0x1f)
            .map(|&(_, operation)| operation)
    }

    /// The BTH opcode. An operation that has none gets a reserved one.
    pub fn opcode(self, service: Service) -> u8 {
        let code = OPERATIONS.iter().find(|(_, operation)| *operation == self);
        (transport(service) << 5) | code.map_or(0x1d, |&(code, _)| code)
    }

    pub fn is_response(self) -> bool {
        matches!(self, Self::ReadResponse(_) | Self::Ack | Self::AtomicAck)
    }

    pub fn is_atomic(self) -> bool {
        matches!(
            self,
            Self::CompareSwap | Self::FetchAdd | Self::MaskedCompareSwap | Self::MaskedFetchAdd
        )
    }
}

/// The top three bits of a service's BTH opcodes.
fn transport(service: Service) -> u8 {
    match service {
        Service::RC => 0,
        Service::UC => 1,
        Service::XRC => 5,
        _ => 3,
    }
}

/// A packet with its headers decoded. The opcode says which extended headers it has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Packet {
    pub lrh: Lrh,
    /// It goes over Ethernet, where its LRH says only whether it is a multicast.
    pub roce: Option<Roce>,
    pub grh: Option<Grh>,
    pub bth: Bth,
    pub deth: Deth,
    pub xrc_srq: u32,
    pub reth: Reth,
    pub atomic: AtomicEth,
    pub aeth: Aeth,
    /// An atomic's original value.
    pub original: u64,
    /// The immediate data, or the key to invalidate.
    pub immediate: u32,
    pub payload: Vec<u8>,
}

/// Which extended headers an opcode brings, in their order on the wire.
#[derive(Default)]
struct Headers {
    deth: bool,
    xrc: bool,
    reth: bool,
    atomic: bool,
    aeth: bool,
    original: bool,
    immediate: bool,
}

impl Headers {
    fn of(opcode: u8) -> Self {
        use Operation::*;
        let Some(operation) = Operation::from_opcode(opcode) else {
            return Self::default();
        };
        Self {
            deth: opcode >> 5 == transport(Service::UD),
            xrc: opcode >> 5 == transport(Service::XRC) && !operation.is_response(),
            reth: matches!(
                operation,
                Write(Position { first: true, .. }, _) | ReadRequest
            ),
            atomic: operation.is_atomic(),
            aeth: operation.is_response() && operation != ReadResponse(Position::MIDDLE),
            original: operation == AtomicAck,
            immediate: matches!(operation, Send(_, extra) | Write(_, extra) if extra != Extra::None),
        }
    }

    fn len(&self) -> usize {
        let sizes = [
            (self.deth, Deth::SIZE),
            (self.xrc, 4),
            (self.reth, Reth::SIZE),
            (self.atomic, AtomicEth::SIZE),
            (self.aeth, Aeth::SIZE),
            (self.original, 8),
            (self.immediate, 4),
        ];
        sizes
            .iter()
            .map(|&(present, size)| usize::from(present) * size)
            .sum()
    }
}

/// Takes a header from the front of `bytes`, if it is `present`.
fn take<'a>(bytes: &mut &'a [u8], present: bool, len: usize) -> Option<&'a [u8]> {
    let (header, rest) = bytes.split_at_checked(if present { len } else { 0 })?;
    *bytes = rest;
    Some(header)
}

/// A GRH as the ICRC takes it.
fn invariant(grh: Grh) -> Grh {
    Grh {
        traffic_class: !0,
        flow_label: !0,
        hop_limit: !0,
        ..grh
    }
}

fn number(bytes: &[u8]) -> u64 {
    bytes
        .iter()
        .fold(0, |sum, &byte| (sum << 8) | u64::from(byte))
}

impl Packet {
    /// A subnet or general management packet.
    pub fn management(qpn: u32, slid: u16, dlid: u16, mad: &[u8]) -> Self {
        let mut packet = Self {
            payload: mad.into(),
            ..Self::default()
        };
        packet.lrh = Lrh {
            vl: if qpn == 0 { MANAGEMENT_VL } else { 0 },
            slid,
            dlid,
            ..packet.lrh
        };
        packet.bth = Bth {
            opcode: prm::packet::UD_SEND_ONLY,
            pkey: DEFAULT_PKEY,
            qpn,
            ..packet.bth
        };
        packet.deth = Deth {
            qkey: if qpn == 0 { 0 } else { prm::packet::GSI_QKEY },
            source_qpn: qpn,
        };
        packet.seal();
        packet
    }

    pub fn operation(&self) -> Option<Operation> {
        Operation::from_opcode(self.bth.opcode)
    }

    pub fn is_for(&self, service: Service) -> bool {
        self.bth.opcode >> 5 == transport(service)
    }

    pub fn is_multicast(&self) -> bool {
        (FIRST_MULTICAST_LID..prm::mad::PERMISSIVE_LID).contains(&self.lrh.dlid)
    }

    pub fn is_smp(&self) -> bool {
        self.lrh.vl == MANAGEMENT_VL
    }

    /// Fills in the lengths, the padding and the next-header fields.
    pub fn seal(&mut self) {
        let padded = self.payload.len().next_multiple_of(4);
        self.bth.pad = (padded - self.payload.len()) as u8;
        let mut len = Bth::SIZE + Headers::of(self.bth.opcode).len() + padded + ICRC_SIZE;
        self.lrh.next_header = NEXT_BTH;
        if let Some(grh) = &mut self.grh {
            *grh = Grh {
                version: GRH_VERSION,
                next_header: GRH_NEXT_BTH,
                payload_length: len as u16,
                ..*grh
            };
            self.lrh.next_header = NEXT_GRH;
            len += Grh::SIZE;
        }
        self.lrh.words = ((Lrh::SIZE + len) / 4) as u16;
    }

    /// Reads a packet that ends with its ICRC, which is not checked.
    pub fn parse(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let lrh = Lrh::decode(take(bytes, true, Lrh::SIZE)?);
        let global = lrh.next_header == NEXT_GRH;
        let grh = Grh::decode(take(bytes, global, Grh::SIZE)?);
        Some(Self {
            lrh,
            grh: global.then_some(grh),
            ..Self::parse_transport(bytes)?
        })
    }

    /// The same from the BTH on.
    fn parse_transport(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let bth = Bth::decode(take(bytes, true, Bth::SIZE)?);
        let has = Headers::of(bth.opcode);
        Some(Self {
            bth,
            deth: Deth::decode(take(bytes, has.deth, Deth::SIZE)?),
            xrc_srq: number(take(bytes, has.xrc, 4)?) as u32,
            reth: Reth::decode(take(bytes, has.reth, Reth::SIZE)?),
            atomic: AtomicEth::decode(take(bytes, has.atomic, AtomicEth::SIZE)?),
            aeth: Aeth::decode(take(bytes, has.aeth, Aeth::SIZE)?),
            original: number(take(bytes, has.original, 8)?),
            immediate: number(take(bytes, has.immediate, 4)?) as u32,
            payload: bytes[..bytes.len().checked_sub(ICRC_SIZE + usize::from(bth.pad))?].into(),
            ..Default::default()
        })
    }

    /// Appends the bytes from the BTH up to the ICRC.
    fn write_transport(&self, bytes: &mut Vec<u8>) {
        let has = Headers::of(self.bth.opcode);
        let parts: [(bool, &[u8]); 10] = [
            (true, &self.bth.encode()),
            (has.deth, &self.deth.encode()),
            (has.xrc, &self.xrc_srq.to_be_bytes()),
            (has.reth, &self.reth.encode()),
            (has.atomic, &self.atomic.encode()),
            (has.aeth, &self.aeth.encode()),
            (has.original, &self.original.to_be_bytes()),
            (has.immediate, &self.immediate.to_be_bytes()),
            (true, &self.payload),
            (true, &[0; 3][..usize::from(self.bth.pad & 3)]),
        ];
        for (_, part) in parts.iter().filter(|(present, _)| *present) {
            bytes.extend_from_slice(part);
        }
    }

    /// The bytes on the wire, from the LRH through the ICRC.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = self.lrh.encode().to_vec();
        bytes.extend(self.grh.iter().flat_map(Grh::encode));
        self.write_transport(&mut bytes);

        // The ICRC takes as ones whatever a switch or router may change.
        let mut invariant = bytes.clone();
        let mut bth = Lrh::SIZE;
        if let Some(grh) = self.grh {
            self::invariant(grh).encode_into(&mut invariant[Lrh::SIZE..]);
            invariant[..Lrh::SIZE].fill(!0);
            bth += Grh::SIZE;
        }
        invariant[0] |= 0xf0;
        invariant[bth + 4] = !0;
        bytes.extend(crc32fast::hash(&invariant).to_le_bytes());
        bytes
    }
}
