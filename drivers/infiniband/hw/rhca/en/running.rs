// SPDX-License-Identifier: GPL-2.0

//! All that a port has while its interface is up. It is made and undone in `mlx4_en`'s order.

use super::{
    filters::wanted,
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
    icm::{commands::CloseIb, Number},
    prelude::*,
};
use kernel::time::delay::fsleep;
use net::device::Locked;

/// How long `mlx4_en` waits after resetting a QP before it unmaps the frames that were not sent.
const READS_IN_FLIGHT: Delta = Delta::from_millis(10);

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
        let qpn = this.start_receiving(port, &qps, own.qp_number(wire)?)?;
        for index in 0..u16::try_from(channels.tx)? {
            let ring = TxRing::new(port, device, (settings, &qps), (index, moderator.tx()))?;
            this.tx.push(ring, GFP_KERNEL)?;
        }

        settings.configure(wire)?;
        wire.report_mtu(settings.mtu)?;
        let steering = this.steering.insert(Steering::new(wire, own, qpn)?);
        this.open = Some(wire.open()?);
        steering.attach(wanted(settings.address, None))?;
        this.tx.iter_mut().try_for_each(TxRing::start)?;
        Ok(this)
    }

    /// Makes the QPs that receive. Frames are to be `steered` to one of them, whose QPN is returned.
    fn start_receiving(&mut self, port: &Port, qps: &QpSetup<'_>, steered: Number) -> Result<u32> {
        let (qpn, count) = (steered.value, u32::try_from(self.rx.len())?);
        let first = self.rx.first().ok_or(EINVAL)?;
        if count == 1 {
            let qp = first.ring.start(qps, steered, &first.cq)?;
            self.rx_qps.push(qp, GFP_KERNEL)?;
            return Ok(qpn);
        }
        let numbers = qps.numbers(count)?;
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
        self.tx.iter_mut().for_each(|ring| ring.on_card = None);
        fsleep(READS_IN_FLIGHT);
        self.tx.clear();
        self.steering.iter_mut().for_each(Steering::detach_unicast);
    }
}
