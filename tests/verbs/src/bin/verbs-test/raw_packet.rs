// SPDX-License-Identifier: GPL-2.0

//! Frames from a raw packet QP.

use crate::rig::{random_bytes, End};
use crate::Options;
use anyhow::Result;
use verbs::sys::*;
use verbs::Work;

const ETHERNET: usize = 14;
const IPV4: usize = 20;
const UDP: usize = 8;

/// A broadcast for UDP's discard port, from the addresses that are kept for documentation.
fn broadcast(data: &[u8]) -> Vec<u8> {
    let udp_length = (UDP + data.len()) as u16;
    let (ttl_and_protocol, checksum_word) = (0x4011, 5);
    let mut ip = [
        0x4500,
        IPV4 as u16 + udp_length,
        1,
        0,
        ttl_and_protocol,
        0,
        0xc000,
        0x0201,
        0xffff,
        0xffff,
    ];
    let sum: u32 = ip.iter().copied().map(u32::from).sum();
    ip[checksum_word] = !((sum % 0xffff) as u16);
    let ethernet = [0xffff, 0xffff, 0xffff, 0x0000, 0x5e00, 0x5301, 0x0800];
    let headers = [&ethernet[..], &ip, &[9, 9, udp_length, 0]].concat();
    let headers = headers.into_iter().flat_map(u16::to_be_bytes);
    headers.chain(data.iter().copied()).collect()
}

/// Sends `--rounds` broadcasts of random lengths. Whoever receives them judges them.
pub fn send(options: &Options) -> Result<()> {
    let end = End::open(options)?;
    let qp = end.qp(IBV_QPT_RAW_PACKET)?;
    let on_port = ibv_qp_attr {
        port_num: end.port_number,
        ..Default::default()
    };
    qp.modify(IBV_QPS_INIT, &on_port, IBV_QP_PORT)?;
    qp.enter(IBV_QPS_RTR)?;
    qp.enter(IBV_QPS_RTS)?;
    for id in 0..options.rounds {
        let frame = broadcast(&random_bytes(fastrand::usize(..=1500 - IPV4 - UDP)));
        end.arena.buffer.write(0, &frame);
        let pieces = end.sges(&[0..ETHERNET + IPV4, ETHERNET + IPV4..frame.len()]);
        qp.send(Work::new(id, IBV_WR_SEND, &pieces))?;
        end.cq.success(id)?;
    }
    Ok(())
}
