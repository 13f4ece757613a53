// SPDX-License-Identifier: GPL-2.0

//! Owns the fetching and parsing of send WQEs, in each family's format.

mod mlx5;
mod ring;

use super::{
    qp::{Attributes, Role},
    receive_queue::{ADDRESS_UNIT, MAX_CHAINS, SIZE_UNIT},
};
use crate::{
    card::function::{
        mkeys::Umr,
        protection::{Access, Buffer, Owner},
        tables::Tables,
    },
    frame::Tag,
    memory::Denied,
    profile::{Chip, Family},
};
use prm::wqe::MlxRoute;
use prm::{
    connectx::{
        ControlSegment, FastRegisterSegment, InvalidateSegment, LsoSegment, RoceDatagramSegment,
        SendFlags, Signaled,
    },
    infinihost::{Link, NextSegment, RecordType, TavorDatagramSegment},
    mlx5::EthernetSegment,
    packet::{EtherType, Mac},
    qp::{AddressVector, Service},
    regs::{MemfreeSendDoorbell, TavorSendDoorbell},
    wqe::{
        AtomicSegment, BindSegment, DataSegment, DatagramSegment, InlineSegment, RemoteSegment,
        SendOpcode, Syndrome,
    },
    Layout,
};
use std::collections::VecDeque;

/// Part of a message's data.
#[derive(Clone, Debug)]
pub enum Piece {
    Inline(Vec<u8>),
    Entry(DataSegment),
}

impl Piece {
    pub fn len(&self) -> u64 {
        match self {
            Self::Inline(bytes) => bytes.len() as u64,
            Self::Entry(entry) => entry.byte_count.into(),
        }
    }
}

/// What a WQE holds between its first segment and its data.
#[derive(Clone, Debug, Default)]
pub enum Work {
    #[default]
    Nothing,
    Send,
    Write(RemoteSegment),
    Read(RemoteSegment),
    /// The operands, then the masks.
    Atomic(RemoteSegment, AtomicSegment, AtomicSegment),
    /// With LSO, the most payload in a packet and the headers of each.
    Datagram(DatagramSegment, Option<(u16, Vec<u8>)>),
    /// The data is a whole packet.
    Raw(MlxRoute),
    Bind(BindSegment),
    Register(FastRegisterSegment),
    Invalidate(u32),
    /// The data is the key's translations.
    Umr(Box<Umr>),
    /// mlx5: the data is an Ethernet frame, from its inline headers on.
    Frame(EthernetSegment),
    /// ConnectX: the data is an Ethernet frame, or with LSO as in a datagram.
    RingFrame(Option<(u16, Vec<u8>)>),
    Malformed(Syndrome),
}

/// What a ConnectX's WQE says of the Ethernet header, outside its data.
#[derive(Clone, Copy, Debug, Default)]
pub struct SendLink {
    pub dmac: Mac,
    pub tag: Option<(EtherType, Tag)>,
}

/// A send WQE, parsed.
#[derive(Clone, Debug, Default)]
pub struct Request {
    /// What its CQE calls it.
    pub id: u32,
    /// It is the first of those that a doorbell announced.
    pub starts_chain: bool,
    pub opcode: SendOpcode,
    pub fence: bool,
    /// The other families' are put in ConnectX's terms.
    pub flags: SendFlags,
    /// The word that they came from.
    pub flags_word: [u8; 4],
    pub immediate: u32,
    pub work: Work,
    pub data: Vec<Piece>,
    pub len: u64,
    pub link: SendLink,
    /// On mlx5 or in a ring: what is wrong with its control segment.
    pub flaw: Option<&'static str>,
}

/// InfiniHost: the next WQE of those that one doorbell announced.
#[derive(Clone, Copy)]
struct Chain {
    offset: u32,
    opcode: SendOpcode,
    size: u8,
    fence: bool,
    first: bool,
    /// Mem-free: the requests left, and the counter of this one. On Tavor the links alone say.
    counted: Option<(u8, u16)>,
}

pub struct SendQueue {
    buffer: Buffer,
    /// Where the queue starts in its buffer.
    base: u32,
    log_size: u8,
    pub stride: u32,
    /// Mem-free and mlx5: where its doorbell record is.
    record: u64,
    chains: VecDeque<Chain>,
    /// ConnectX and mlx5: there has been a doorbell since the queue was last found empty.
    rung: bool,
    /// InfiniHost: where the last WQE that was fetched lies.
    previous: Option<u32>,
    /// mlx5: the next WQE, if it has come through a BlueFlame register.
    pushed: Option<Vec<u8>>,
    pub consumed: u32,
}

/// Reads segments one after another.
struct Segments<'a>(&'a [u8]);

impl Segments<'_> {
    fn next<L: Layout>(&mut self) -> Result<L, Syndrome> {
        let (segment, rest) = self
            .0
            .split_at_checked(L::SIZE)
            .ok_or(Syndrome::LOCAL_QP_OPERATION)?;
        self.0 = rest;
        Ok(L::decode(segment))
    }

    /// The bytes that follow a one-word header, which are padded with it to a whole unit.
    fn inline(&mut self, len: usize) -> Result<Vec<u8>, Syndrome> {
        let end = InlineSegment::SIZE + len;
        let bytes = self
            .0
            .get(InlineSegment::SIZE..end)
            .ok_or(Syndrome::LOCAL_QP_OPERATION)?
            .to_vec();
        self.0 = self
            .0
            .get(end.next_multiple_of(SIZE_UNIT)..)
            .unwrap_or_default();
        Ok(bytes)
    }
}

impl Request {
    /// Fills in `work` and `data` from the whole WQE.
    fn parse(
        &mut self,
        tables: &Tables,
        service: Service,
        owner: Owner,
        bytes: &[u8],
    ) -> Result<(), Syndrome> {
        use SendOpcode as Op;
        let connectx = tables.chip == Chip::Connectx;
        let reliable = [Service::RC, Service::XRC].contains(&service);
        let connected = reliable || service == Service::UC;
        let mut segments = Segments(bytes);
        segments.next::<ControlSegment>()?;
        self.work = match (self.opcode, service) {
            (Op::NOP, _) => return Ok(()),
            (Op::SEND | Op::SEND_IMM, Service::MLX) => {
                self.link.dmac = ring::destination(bytes);
                Work::Raw(MlxRoute::decode(&bytes[SIZE_UNIT - MlxRoute::SIZE..]))
            }
            (Op::SEND | Op::SEND_IMM, Service::UD) if tables.chip == Chip::Tavor => {
                let TavorDatagramSegment {
                    lkey,
                    av_address,
                    qpn,
                    qkey,
                } = segments.next()?;
                let mut av = [0; AddressVector::SIZE];
                let span =
                    tables.resolve(owner, lkey, Access::LocalRead, av_address, av.len() as u64);
                span.and_then(|span| tables.read(span, 0, &mut av))
                    .map_err(|_| Syndrome::LOCAL_PROTECTION)?;
                tables.recorder.note("av", "UD", &av);
                Work::Datagram(
                    DatagramSegment {
                        av: Layout::decode(&av),
                        qpn,
                        qkey,
                    },
                    None,
                )
            }
            (Op::SEND | Op::SEND_IMM, Service::UD) => {
                let target: RoceDatagramSegment = segments.next()?;
                self.link = SendLink {
                    dmac: target.dmac,
                    tag: (target.tagged).then_some((EtherType::VLAN, Tag(target.tag))),
                };
                Work::Datagram(target.datagram, None)
            }
            (Op::LSO, Service::UD) if connectx => {
                let target = segments.next()?;
                let lso = LsoSegment::decode(segments.0);
                Work::Datagram(
                    target,
                    Some((lso.mss, segments.inline(lso.header_size.into())?)),
                )
            }
            (Op::SEND | Op::SEND_IMM, _) => Work::Send,
            (Op::SEND_INVALIDATE, _) if connectx && reliable => Work::Send,
            (Op::RDMA_WRITE | Op::RDMA_WRITE_IMM, _) if connected => Work::Write(segments.next()?),
            (Op::RDMA_READ, _) if reliable => Work::Read(segments.next()?),
            (Op::COMPARE_SWAP | Op::FETCH_ADD, _) if reliable => {
                Work::Atomic(segments.next()?, segments.next()?, Default::default())
            }
            (Op::MASKED_FETCH_ADD, _) if connectx && reliable => {
                Work::Atomic(segments.next()?, segments.next()?, Default::default())
            }
            (Op::MASKED_COMPARE_SWAP, _) if connectx && reliable => {
                Work::Atomic(segments.next()?, segments.next()?, segments.next()?)
            }
            (Op::BIND_WINDOW, _) if connected => Work::Bind(segments.next()?),
            (Op::FAST_REGISTER, _) if connectx && connected => Work::Register(segments.next()?),
            (Op::LOCAL_INVALIDATE, _) if connectx && connected => {
                Work::Invalidate(segments.next::<InvalidateSegment>()?.key)
            }
            _ => return Err(Syndrome::LOCAL_QP_OPERATION),
        };
        self.parse_data(segments)
    }

    /// Takes the segments that are left as the message's data.
    fn parse_data(&mut self, mut segments: Segments<'_>) -> Result<(), Syndrome> {
        while !segments.0.is_empty() {
            let header = InlineSegment::decode(segments.0);
            let piece = match header.inline {
                true => Piece::Inline(segments.inline(header.byte_count.into())?),
                false => Piece::Entry(segments.next()?),
            };
            self.len += piece.len();
            self.data.push(piece);
        }
        Ok(())
    }
}

impl SendQueue {
    pub fn new(buffer: Buffer, base: u32, log_size: u8, log_stride: u8, record: u64) -> Self {
        let stride = (SIZE_UNIT as u32) << log_stride;
        Self {
            buffer,
            base,
            log_size,
            stride,
            record,
            chains: VecDeque::new(),
            rung: false,
            previous: None,
            pushed: None,
            consumed: 0,
        }
    }

    fn offset(&self, counter: u32) -> u32 {
        self.base
            .wrapping_add((counter & ((1 << self.log_size) - 1)) * self.stride)
    }

    /// How many WQEs it has.
    pub fn size(&self) -> u32 {
        1 << self.log_size
    }

    /// The word at `offset` in the WQE that `counter` stands at.
    pub fn word(&self, tables: &Tables, counter: u32, offset: u32) -> Result<[u8; 4], Denied> {
        let (mut word, at) = ([0; 4], self.offset(counter).wrapping_add(offset));
        tables.read_queue(&self.buffer, at.into(), &mut word)?;
        Ok(word)
    }

    /// ConnectX: whether the owner bit says that WQE `counter` is there.
    pub fn is_posted(&self, tables: &Tables, counter: u32) -> Result<bool, Denied> {
        let owner = ControlSegment::decode(&self.word(tables, counter, 0)?).owner;
        Ok(owner == (counter & self.size() != 0))
    }

    /// ConnectX: whether a doorbell has announced a WQE that is still to be fetched.
    pub fn has_wqe(&self, tables: &Tables) -> bool {
        self.rung && self.is_posted(tables, self.consumed) == Ok(true)
    }

    /// Notes a doorbell that says only which queue has work.
    pub fn ring(&mut self) {
        self.rung = true;
    }

    /// Notes an InfiniHost's doorbell, which describes the first WQE of a chain.
    pub fn ring_chain(&mut self, chip: Chip, words: &[u8]) {
        if self.chains.len() >= MAX_CHAINS {
            return;
        }
        // The two doorbells differ only in how they say where the first WQE is.
        let TavorSendDoorbell {
            address,
            fence,
            opcode,
            size,
            ..
        } = Layout::decode(words);
        let MemfreeSendDoorbell { count, counter, .. } = Layout::decode(words);
        let counted = (chip == Chip::Memfree).then_some((count, counter));
        let offset = match counted {
            Some(_) => self.offset(counter.into()),
            None => address * ADDRESS_UNIT,
        };
        self.chains.push_back(Chain {
            offset,
            opcode,
            size,
            fence,
            first: true,
            counted,
        });
    }

    /// Forgets the doorbells so far.
    pub fn abandon(&mut self) {
        self.chains.clear();
        self.rung = false;
    }

    /// Takes the next WQE, if there is one. It fails only if the queue itself cannot be read.
    pub fn take(
        &mut self,
        tables: &Tables,
        qp: &Attributes,
        owner: Owner,
    ) -> Result<Option<Request>, Denied> {
        if tables.family == Family::Mlx5 {
            return self.take_counted(tables, qp, owner.qpn);
        }
        let service = qp.service;
        let taken = match tables.chip {
            Chip::Connectx => self.take_owned(tables)?,
            _ => self.take_linked(tables, owner.qpn)?,
        };
        Ok(taken.map(|(mut request, bytes)| {
            request.flags_word = std::array::from_fn(|i| bytes[SIZE_UNIT - MlxRoute::SIZE + i]);
            let (recorder, opcode) = (&tables.recorder, request.opcode);
            let parsed = if let Role::Ring { .. } = qp.role {
                recorder.note("send", format_args!("ETH/{opcode}"), &bytes);
                request.parse_frame(&bytes)
            } else {
                recorder.note("send", format_args!("{service}/{opcode}"), &bytes);
                request.parse(tables, service, owner, &bytes)
            };
            if let Err(syndrome) = parsed {
                request.work = Work::Malformed(syndrome);
            }
            request
        }))
    }

    /// ConnectX: the owner bit says whether a WQE is there.
    fn take_owned(&mut self, tables: &Tables) -> Result<Option<(Request, Vec<u8>)>, Denied> {
        let mut first = [0; ControlSegment::SIZE];
        let offset = self.offset(self.consumed).into();
        self.rung = self.rung && self.is_posted(tables, self.consumed)?;
        if !self.rung {
            return Ok(None);
        }
        tables.read_queue(&self.buffer, offset, &mut first)?;
        let control = ControlSegment::decode(&first);
        let id = self.consumed;
        let mut bytes = vec![0; usize::from(control.size.max(1)) * SIZE_UNIT];
        for block in bytes.chunks_mut(self.stride as usize) {
            tables.read_queue(&self.buffer, self.offset(self.consumed).into(), block)?;
            self.consumed = self.consumed.wrapping_add(1);
        }
        let ControlSegment {
            opcode,
            fence,
            flags,
            immediate,
            ..
        } = control;
        Ok(Some((
            Request {
                id,
                opcode,
                fence,
                flags,
                immediate,
                ..Default::default()
            },
            bytes,
        )))
    }

    /// InfiniHost: a doorbell describes a WQE, and each WQE the next.
    fn take_linked(
        &mut self,
        tables: &Tables,
        qpn: u32,
    ) -> Result<Option<(Request, Vec<u8>)>, Denied> {
        let Some(chain) = self.chains.pop_front() else {
            return Ok(None);
        };
        if let Some((_, counter)) = chain.counted {
            // The doorbell must carry on from the last, and the record must cover it.
            let record = tables.record(self.record)?;
            let covered = (record.counter as u16).wrapping_sub(counter) != 0;
            if counter != self.consumed as u16
                || !covered
                || (record.kind, record.number) != (RecordType::SQ, qpn)
            {
                return Err(Denied);
            }
        }
        // A card that is still at the last WQE follows its link, and ignores the doorbell.
        let previous = self.previous.replace(chain.offset);
        if let Some(offset) = previous.filter(|_| chain.first && tables.recorder.is_on()) {
            let mut link = [0; Link::SIZE];
            tables.read_queue(&self.buffer, offset.into(), &mut link)?;
            tables.recorder.note("link", chain.opcode, &link);
        }
        let mut bytes = vec![0; usize::from(chain.size.max(1)) * SIZE_UNIT];
        tables.read_queue(&self.buffer, chain.offset.into(), &mut bytes)?;
        self.consumed = self.consumed.wrapping_add(1);
        let NextSegment {
            next,
            flags,
            immediate,
        } = Layout::decode(&bytes);
        let flags = SendFlags {
            signaled: Signaled(flags.signaled),
            solicited: flags.solicited,
            ip_checksum: flags.ip_checksum,
            l4_checksum: flags.l4_checksum,
            ..Default::default()
        };
        let counted = chain
            .counted
            .map(|(left, counter)| (left.saturating_sub(1), counter.wrapping_add(1)));
        if counted.map_or(next.size != 0 && !next.doorbell, |(left, _)| left > 0) {
            let offset = next.address * ADDRESS_UNIT;
            self.chains.push_front(Chain {
                offset,
                opcode: next.opcode,
                size: next.size,
                fence: next.fence,
                first: false,
                counted,
            });
        }
        let Chain {
            offset: id,
            first: starts_chain,
            opcode,
            fence,
            ..
        } = chain;
        Ok(Some((
            Request {
                id,
                starts_chain,
                opcode,
                fence,
                flags,
                immediate,
                ..Default::default()
            },
            bytes,
        )))
    }
}
