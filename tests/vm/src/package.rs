// SPDX-License-Identifier: GPL-2.0

//! What differs when `lab` is installed as `hcalab`, with no source tree and no tool tree.
//!
//! Its kernel and its programs then come from the package, and the guests' root is the machine's.

use anyhow::{ensure, Context, Result};
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

/// The programs that a run needs, and the Debian package that has it.
const NEEDS: [(&str, &str); 6] = [
    ("cpio", "cpio"),
    ("depmod", "kmod"),
    ("ip", "iproute2"),
    ("qemu-system-x86_64", "qemu-system-x86"),
    ("find", "findutils"),
    ("xz", "xz-utils"),
];

/// The variables that would name, in a guest, what only the host has.
const HOSTS_OWN: [&str; 7] = [
    "DBUS_SESSION_BUS_ADDRESS",
    "HOSTNAME",
    "PATH",
    "PWD",
    "SSH_AUTH_SOCK",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
];

/// Where the system's programs are. A user's path may lack `/usr/sbin`.
const SYSTEM_PATH: &str = "/usr/sbin:/usr/bin";

/// The package's own files, if this program is installed: `lib/hcalab`, beside its `bin`.
pub(crate) fn folder() -> Option<&'static Path> {
    static FOLDER: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
        let program = std::env::current_exe().ok()?;
        Some(program.parent()?.parent()?.join("lib/hcalab")).filter(|folder| folder.is_dir())
    });
    FOLDER.as_deref()
}

/// Whether this program is installed.
pub fn is_installed() -> bool {
    folder().is_some()
}

/// The folder of the package's kernel.
pub(crate) fn kernel(folder: &Path) -> Result<PathBuf> {
    let mut releases = std::fs::read_dir(folder.join("modules"))?;
    Ok(releases
        .next()
        .context("the package has no kernel")??
        .path())
}

/// Where the logs and the unpacked modules are kept.
pub(crate) fn cache() -> Result<PathBuf> {
    let under = |(name, path)| {
        let folder = std::env::var_os(name).filter(|value| !value.is_empty())?;
        Some(Path::new(&folder).join(path))
    };
    let places = [
        ("HCALAB_CACHE", ""),
        ("XDG_CACHE_HOME", "hcalab"),
        ("HOME", ".cache/hcalab"),
    ];
    let advice = "set HCALAB_CACHE to a folder that you can write to";
    let cache = places.into_iter().find_map(under).context(advice)?;
    std::fs::create_dir_all(&cache)
        .and_then(|()| Ok(rustix::fs::access(&cache, rustix::fs::Access::WRITE_OK)?))
        .and_then(|()| cache.canonicalize())
        .with_context(|| format!("{advice}; {} will not do", cache.display()))
}

/// What the user's commands take from this process's environment.
pub(crate) fn variables() -> Vec<(OsString, OsString)> {
    let mut variables = Vec::from_iter(std::env::vars_os());
    variables.retain(|(name, _)| !HOSTS_OWN.iter().any(|own| name == own));
    let mut path = OsString::from("/rhca/bin:");
    path.push(std::env::var_os("PATH").unwrap_or(SYSTEM_PATH.into()));
    variables.push(("PATH".into(), path));
    variables
}

/// Ends the path with the system's folders. Call it before any thread starts.
pub fn complete_path() {
    let mut path = std::env::var_os("PATH").unwrap_or_default();
    path.push(if path.is_empty() { "" } else { ":" });
    path.push(SYSTEM_PATH);
    std::env::set_var("PATH", path);
}

/// Fails if the machine lacks what a run needs.
pub(crate) fn check_machine(subnet_manager: bool) -> Result<()> {
    for (program, package) in NEEDS
        .into_iter()
        .chain(subnet_manager.then_some(("opensm", "opensm")))
    {
        let path = std::env::var_os("PATH").unwrap_or_default();
        ensure!(
            std::env::split_paths(&path).any(|folder| folder.join(program).exists()),
            "{program} is missing; install the package {package}"
        );
    }
    let mut qemu = Command::new("qemu-system-x86_64");
    let help = crate::output(qemu.args(["-device", "vfio-user-pci,help"])).unwrap_or_default();
    ensure!(
        help.contains("socket"),
        "this QEMU has no vfio-user; install qemu-system-x86 from Debian's backports"
    );
    Ok(())
}
