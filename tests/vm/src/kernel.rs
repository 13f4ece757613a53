// SPDX-License-Identifier: GPL-2.0

//! A guest's kernel: its image, its modules, its initramfs, and the driver built against it.

use crate::arch::{Arch, Cross};
use crate::host::{build_dir, lock, output, top};
use crate::package;
use anyhow::{bail, ensure, Context, Result};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

const INIT: &str = include_str!("../init");

/// What the initramfs loads, unless it is built in.
const BOOT_MODULES: [&str; 4] = ["virtio_pci", "virtio_console", "9pnet_virtio", "9p"];

/// The modules that most guests load. They and those that they need are staged: unpacked and
/// stripped on the host, which is much faster.
const STAGED_MODULES: &str = "ib_core ib_uverbs ib_umad ib_cm rdma_cm rdma_ucm ib_ipoib ib_mthca \
    mlx4_core mlx4_en mlx4_ib mlx5_core mlx5_ib rdma_rxe nvme_rdma nvmet_rdma rpcrdma ib_srp ib_iser \
    brd dummy loop aer_inject 8021q bonding bridge geneve";

/// The options without which a kernel cannot be a guest.
const NEEDED_OPTIONS: &str = "BLK_DEV_INITRD BINFMT_SCRIPT DEVTMPFS PROC_FS SYSFS MODULES \
    VIRTIO_PCI VIRTIO_CONSOLE NET_9P_VIRTIO 9P_FS INFINIBAND_USER_ACCESS";

/// Which kernel to boot.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum KernelChoice {
    /// Debian's.
    Stock,
    /// Debian's for arm64.
    Cross(Arch),
    /// The project's, with sanitizers and KUnit.
    Debug,
    /// One that the user built in this folder.
    Dir(PathBuf),
}

impl std::str::FromStr for KernelChoice {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match (name, fs::canonicalize(name)) {
            ("stock", _) => Ok(Self::Stock),
            ("debug", _) => Ok(Self::Debug),
            (_, Ok(dir)) if dir.join(".config").exists() => Ok(Self::Dir(dir)),
            _ => Err("the choices are stock, debug and a kernel's build folder".into()),
        }
    }
}

/// A built `ib_rhca.ko`.
#[derive(Clone, Debug)]
pub struct Module(pub PathBuf);

/// A kernel that is ready to boot.
#[derive(Debug)]
pub struct Kernel {
    /// Its build folder, unless it was prepared only to boot.
    pub build: PathBuf,
    pub(crate) arch: Arch,
    /// `None` for x86-64.
    pub(crate) cross: Option<Cross>,
    /// Whether it has KASAN.
    pub(crate) sanitized: bool,
    pub(crate) release: String,
    pub(crate) image: PathBuf,
    /// Holds `initramfs`, the staged `modules/`, and the indexes of all modules.
    pub(crate) stage: PathBuf,
    /// Its modules as they were built, by name.
    pub(crate) modules: BTreeMap<String, PathBuf>,
    /// The folder that holds them all.
    pub(crate) modules_dir: PathBuf,
}

fn read(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Runs one of the project's scripts, which reports for itself and prints a path.
pub(crate) fn script(name: &str, arguments: &[&std::ffi::OsStr]) -> Result<PathBuf> {
    let mut command = Command::new(top().join("scripts").join(name));
    let path = output(command.args(arguments).stderr(Stdio::inherit()))?;
    Ok(path.trim_end_matches('\n').into())
}

/// The modules that `list`, a `modules.dep` or a `modules.order`, names.
fn list_modules(list: &Path) -> Result<BTreeMap<String, PathBuf>> {
    let entry = |line: &str| {
        let file = line.split(':').next()?;
        let file = file
            .strip_suffix(".o")
            .map_or(file.into(), |stem| format!("{stem}.ko"));
        let name = file
            .rsplit('/')
            .next()?
            .split('.')
            .next()?
            .replace('-', "_");
        Some((name, list.with_file_name(file)))
    };
    Ok(read(list)?.lines().filter_map(entry).collect())
}

/// Returns the kernel's architecture.
fn check_options(build: &Path) -> Result<Arch> {
    let config = read(&build.join(".config"))?;
    let arch = Arch::of_config(&config);
    let missing: Vec<_> = NEEDED_OPTIONS
        .split_whitespace()
        .chain([arch.console_option()])
        .map(|option| format!("CONFIG_{option}"))
        .filter(|option| !config.contains(&format!("\n{option}=")))
        .collect();
    ensure!(
        missing.is_empty(),
        "to be a guest, {} needs {}",
        build.display(),
        missing.join(", ")
    );
    Ok(arch)
}

impl Kernel {
    /// Builds what is stale of the kernel and of its initramfs.
    pub fn prepare(choice: &KernelChoice) -> Result<Self> {
        let build = match choice {
            KernelChoice::Stock => script("kernel", &["stock".as_ref()])?,
            KernelChoice::Cross(arch) => script("kernel", &[arch.name().as_ref()])?,
            KernelChoice::Debug => script("kernel", &["debug".as_ref()])?,
            KernelChoice::Dir(dir) => dir.clone(),
        };
        let arch = check_options(&build)?;
        if let KernelChoice::Cross(_) = choice {
            return Ok(Self {
                build,
                ..Self::prepare_to_boot(choice)?
            });
        }
        let release = read(&build.join("include/config/kernel.release"));
        // A stock kernel from KERNEL_SRC has an image of its own.
        if *choice == KernelChoice::Stock && !build.join("vmlinux").exists() {
            let installed = Self::installed(arch, Path::new("/lib/modules").join(release?.trim()))?;
            return Ok(Self { build, ..installed });
        }
        let (image, list) = (build.join(arch.image()), build.join("modules.order"));
        if !image.exists() || !list.exists() {
            bail!("{} is not built; run 'make' there", build.display());
        }
        let sanitized = read(&build.join(".config"))?.contains("\nCONFIG_KASAN=y");
        Ok(Self {
            sanitized,
            ..Self::staged(arch, release?.trim(), image, &list)?
        })
    }

    /// The same for a guest that needs no module built. Debian's kernel is then taken as it is.
    pub fn prepare_to_boot(choice: &KernelChoice) -> Result<Self> {
        let from_source = std::env::var_os("KERNEL_SRC").is_some_and(|path| !path.is_empty());
        match (choice, package::folder()) {
            (KernelChoice::Stock, Some(folder)) => {
                Self::installed(Arch::Amd64, package::kernel(folder)?)
            }
            (KernelChoice::Stock, None) if !from_source => {
                Self::installed(Arch::Amd64, script("kernel", &["installed".as_ref()])?)
            }
            (&KernelChoice::Cross(arch), _) => Self::installed(
                arch,
                script("cross", &["kernel".as_ref(), arch.name().as_ref()])?,
            ),
            _ => Self::prepare(choice),
        }
    }

    /// The Debian kernel whose image and modules are in `folder`, which is named after its release.
    fn installed(arch: Arch, folder: PathBuf) -> Result<Self> {
        let release = folder.file_name().context("a kernel has a release")?;
        let unsigned = folder.join("vmlinuz.unsigned");
        let image = match unsigned.exists() {
            true => unsigned,
            false => folder.join("vmlinuz"),
        };
        Self::staged(
            arch,
            &release.to_string_lossy(),
            image,
            &folder.join("modules.dep"),
        )
    }

    /// The kernel whose modules are in `list`, with its stage made.
    fn staged(arch: Arch, release: &str, image: PathBuf, list: &Path) -> Result<Self> {
        let folder = list.parent().context("a list has a folder")?;
        let modules = list_modules(list)?;

        let mut key = DefaultHasher::new();
        (folder, INIT, BOOT_MODULES, STAGED_MODULES).hash(&mut key);
        for file in modules.values().chain([&image]) {
            fs::metadata(file)
                .with_context(|| file.display().to_string())?
                .modified()?
                .hash(&mut key);
        }
        let stage = build_dir()?.join(format!("guests/{:016x}", key.finish()));
        let kernel = Self {
            arch,
            cross: Cross::prepare(arch)?,
            sanitized: false,
            build: folder.into(),
            release: release.into(),
            image,
            stage,
            modules,
            modules_dir: folder.into(),
        };
        let _lock = lock(&kernel.stage.with_extension("lock"))?;
        if !kernel.stage.exists() {
            kernel.make_stage()?;
        }
        Ok(kernel)
    }

    /// Builds the driver, if it is stale. `variables` are passed to Kbuild.
    pub fn build_module(&self, variables: &[&str]) -> Result<Module> {
        let mut arguments = vec![self.build.as_os_str()];
        arguments.extend(variables.iter().map(std::ffi::OsStr::new));
        script("module", &arguments).map(Module)
    }

    /// Appends `name` to `order` after the modules that it needs. A built-in one is passed over.
    fn add_with_needs(&self, name: &str, order: &mut Vec<String>) -> Result<()> {
        let name = name.replace('-', "_");
        if let (Some(file), false) = (self.modules.get(&name), order.contains(&name)) {
            let needs = output(Command::new("modinfo").args(["-F", "depends"]).arg(file))?;
            for need in needs.trim().split(',') {
                self.add_with_needs(need, order)?;
            }
            order.push(name);
        }
        Ok(())
    }

    /// Copies modules in the form that an emulated processor loads fastest.
    fn copy_modules<'a>(
        &self,
        names: impl IntoIterator<Item = &'a str>,
        target: impl Fn(usize, &str) -> PathBuf,
    ) -> Result<()> {
        let mut order = Vec::new();
        for name in names {
            self.add_with_needs(name, &mut order)?;
        }
        for (index, name) in order.iter().enumerate() {
            let (from, to) = (&self.modules[name], target(index, name));
            if from.extension().is_some_and(|extension| extension == "xz") {
                output(
                    Command::new("xz")
                        .arg("-dc")
                        .arg(from)
                        .stdout(File::create(to)?),
                )?;
            } else {
                strip(from, &to)?;
            }
        }
        Ok(())
    }

    fn make_stage(&self) -> Result<()> {
        let new = self.stage.with_extension("new");
        if new.exists() {
            fs::remove_dir_all(&new)?;
        }
        let (root, modules) = (new.join("root"), new.join("modules"));
        for dir in ["modules", "dev", "proc", "sys"] {
            fs::create_dir_all(root.join(dir))?;
        }
        fs::create_dir(&modules)?;
        self.copy_modules(STAGED_MODULES.split_whitespace(), |_, name| {
            modules.join(format!("{name}.ko"))
        })?;
        self.copy_modules(BOOT_MODULES, |index, name| {
            root.join(format!("modules/{index:02}-{name}.ko"))
        })?;
        let programs = package::folder().unwrap_or("/usr/bin".as_ref());
        let programs = self
            .cross
            .as_ref()
            .map_or(programs.into(), |cross| cross.root.join("usr/bin"));
        fs::copy(programs.join("busybox"), root.join("busybox"))?;
        fs::write(root.join("init"), INIT)?;
        fs::set_permissions(root.join("init"), fs::Permissions::from_mode(0o755))?;
        let archive = "find . | cpio --create --format=newc --owner=0:0 --quiet >../initramfs";
        output(Command::new("sh").args(["-c", archive]).current_dir(&root))?;
        fs::remove_dir_all(root)?;
        Ok(fs::rename(new, &self.stage)?)
    }
}

/// Copies a module without its debugging information.
pub(crate) fn strip(from: &Path, to: &Path) -> Result<()> {
    output(
        Command::new("llvm-objcopy")
            .arg("--strip-debug")
            .arg(from)
            .arg(to),
    )
    .map(drop)
}
