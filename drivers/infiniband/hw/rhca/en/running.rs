// SPDX-License-Identifier: GPL-2.0

//! All that a port has while its interface is up. It is made and undone in `mlx4_en`'s order.

use super::{
    moderation::Moderator,
    port::{Port, Settings},
    rx::RxRing,
    tx::TxRing,
};
use crate::{
    cmd::Loan,
    hw::mlx4::ethernet::{
        qp::{QpSetup, RingQp},
        steering::{OwnAddress, Steering},
    },
    icm::commands::CloseIb,
    prelude::*,
};
use net::device::Locked;

#[derive(Default)]
pub(super) struct Running {
    open: Option<Loan<CloseIb>>,
    pub(super) tx: KVec<TxRing>,
    // In teardown order, which `drop` begins.
    /// With one receive ring there is none.
    rss: Option<RingQp>,
    rx_qps: KVec<RingQp>,
    pub(super) steering: Option<Steering>,
    pub(super) rx: KVec<RxRing>,
}

impl Running {
    /// Makes the rings, opens the port, and steers its own address and broadcasts.
    pub(super) fn start(
        port: &Port,
        device: &Locked<Port>,
        settings: &Settings,
        moderator: &mut Moderator,
    ) -> Result<Self> {
        let (wire, channels, mut this) = (&port.wire, settings.channels, Self::default());
        device.set_channels(channels)?;
        // With this room no push fails, which would drop a ring out of order.
        this.rx.reserve(channels.rx as usize, GFP_KERNEL)?;
        this.tx.reserve(channels.tx as usize, GFP_KERNEL)?;
        for index in 0..u16::try_from(channels.rx)? {
            let ring = RxRing::new(port, device, settings, (index, moderator.rx(index)))?;
            this.rx.push(ring, GFP_KERNEL)?;
        }

        let own = OwnAddress::new(wire, settings.address)?;
        let qps = QpSetup {
            wire,
            strips_vlan: settings.strips_vlan,
            owner: port.alarm.clone(),
        };
        let qpn = this.start_receiving(port, &qps, own.qpn_rule(wire)?)?;
        for index in 0..u16::try_from(channels.tx)? {
            let ring = TxRing::new(port, device, (settings, &qps), (index, moderator.tx()))?;
            this.tx.push(ring, GFP_KERNEL)?;
        }

        settings.configure(wire)?;
        wire.report_mtu(settings.mtu)?;
        let steering = this.steering.insert(Steering::new(wire, own, qpn)?);
        this.open = Some(wire.open()?);
        steering.attach(settings.address)?;
        this.tx.iter_mut().try_for_each(TxRing::start)?;
        Ok(this)
    }

    /// Makes the QPs that receive, and returns the one that frames are to be steered to. Its number
    /// comes `offset` after a multiple of `align`.
    fn start_receiving(
        &mut self,
        port: &Port,
        qps: &QpSetup<'_>,
        (offset, align): (u32, u32),
    ) -> Result<u32> {
        let steered = qps.numbers(offset + 1, align)?.pop().ok_or(ENOMEM)?;
        let (qpn, count) = (steered.value, u32::try_from(self.rx.len())?);
        let first = self.rx.first().ok_or(EINVAL)?;
        if count == 1 {
            let qp = first.ring.start(qps, steered, &first.cq)?;
            self.rx_qps.push(qp, GFP_KERNEL)?;
            return Ok(qpn);
        }
        let numbers = qps.numbers(count, count.next_power_of_two())?;
        for (rx, number) in self.rx.iter().zip(numbers) {
            let qp = rx.ring.start(qps, number, &rx.cq)?;
            self.rx_qps.push(qp, GFP_KERNEL)?;
        }
        self.rss = Some(qps.spread(steered, (&self.rx_qps, &first.cq), &port.rss_key)?);
        Ok(qpn)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.open = None;
        self.tx.iter_mut().for_each(|ring| ring.queue.stop());
        self.rx.iter_mut().for_each(|ring| ring.queue.stop());
        self.steering
            .iter_mut()
            .for_each(Steering::detach_multicast);
        self.tx.clear();
        self.steering.iter_mut().for_each(Steering::detach_unicast);
    }
}
