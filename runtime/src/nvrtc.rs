//! Finds NVRTC, which needs no GPU, and turns CUDA source into a cubin.

use crate::driver;
use crate::error::{Error, Result};
use libloading::Library;
use std::ffi::{CString, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::ptr::{null, null_mut};
use std::sync::OnceLock;

/// The library, or its folder. When it is set, nothing else is tried.
const VARIABLE: &str = "SUPEROPT_NVRTC";
const NEWEST: i32 = 13;
const NAMES: [&str; 2] = ["libnvrtc.so.13", "libnvrtc.so.12"];
/// Where NVIDIA's wheels put the library, under a folder of Python packages.
const IN_WHEELS: [&str; 2] = ["nvidia/cu13/lib", "nvidia/cuda_nvrtc/lib"];

static OFFERED: OnceLock<PathBuf> = OnceLock::new();

type Program = *mut c_void;
type Texts = *const *const c_char;
type Size = unsafe extern "C" fn(Program, *mut usize) -> c_int;
type Fetch = unsafe extern "C" fn(Program, *mut u8) -> c_int;

pub struct Nvrtc {
    pub path: PathBuf,
    pub version: (i32, i32),
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: (Size, Fetch),
    cubin: (Size, Fetch),
    /// Keeps the functions loaded.
    _libraries: Vec<Library>,
}

/// Names a folder that a host, such as the Python package, knows NVRTC to be in.
pub fn offer_nvrtc_folder(folder: PathBuf) {
    OFFERED.get_or_init(|| folder);
}

impl Nvrtc {
    pub fn get() -> Result<&'static Nvrtc> {
        static FOUND: OnceLock<Result<Nvrtc>> = OnceLock::new();
        FOUND.get_or_init(find).as_ref().map_err(Clone::clone)
    }

    pub(crate) fn open(path: &Path) -> std::result::Result<Nvrtc, libloading::Error> {
        // NVRTC opens its built-ins by name alone, which succeeds outside the loader's path only once they are loaded.
        let builtins = entries(path.parent().unwrap_or(path), "libnvrtc-builtins.so.");
        // SAFETY: NVIDIA's libraries have harmless initialisers, and the signatures are those of nvrtc.h.
        unsafe {
            let library = Library::new(path)?;
            let mut version = (0, 0);
            library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion")?(
                &mut version.0,
                &mut version.1,
            );
            Ok(Nvrtc {
                path: path.into(),
                version,
                create: *library.get("nvrtcCreateProgram")?,
                compile: *library.get("nvrtcCompileProgram")?,
                destroy: *library.get("nvrtcDestroyProgram")?,
                log: (*library.get("nvrtcGetProgramLogSize")?, *library.get("nvrtcGetProgramLog")?),
                cubin: (*library.get("nvrtcGetCUBINSize")?, *library.get("nvrtcGetCUBIN")?),
                _libraries: builtins.iter().filter_map(|path| Library::new(path).ok()).chain([library]).collect(),
            })
        }
    }

    /// Compiles header-free source for a chip such as `sm_90a`.
    pub fn compile(&self, source: &str, chip: &str) -> Result<Vec<u8>> {
        let text = |text: &str| CString::new(text).map_err(|cause| Error::Compile(cause.to_string()));
        let (source, chip) = (text(source)?, text(&format!("--gpu-architecture={chip}"))?);
        // NVRTC parses one source at a time, and this leaves out the declarations that take half of that.
        let minimal = (self.version >= (12, 4)).then_some(c"--minimal".as_ptr());
        let (options, mut program) = (Vec::from_iter([chip.as_ptr()].into_iter().chain(minimal)), null_mut());
        // SAFETY: the strings outlive the calls, each buffer has the size that NVRTC asks for, and the program is
        // used only between its creation and its destruction.
        unsafe {
            if (self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, null(), null()) != 0 {
                return Err(Error::Compile("it could not create a program".into()));
            }
            let status = (self.compile)(program, options.len() as c_int, options.as_ptr());
            let (measure, fetch) = if status == 0 { self.cubin } else { self.log };
            let mut size = 0;
            measure(program, &mut size);
            let mut bytes = vec![0; size];
            let fetched = size > 0 && fetch(program, bytes.as_mut_ptr()) == 0;
            (self.destroy)(&mut program);
            if status == 0 && fetched { Ok(bytes) } else { Err(Error::Compile(first_errors(&bytes, status))) }
        }
    }
}

fn first_errors(log: &[u8], status: c_int) -> String {
    let log = String::from_utf8_lossy(log);
    let errors: Vec<&str> = log.lines().filter(|line| line.contains("error") || line.contains("fatal")).collect();
    if errors.is_empty() { format!("status {status}") } else { errors[..errors.len().min(3)].join("; ") }
}

/// One whose code the driver runs, if there is a driver.
fn find() -> Result<Nvrtc> {
    let old_driver = driver::start().ok().filter(|&(major, _)| major < NEWEST);
    let (names, advice) = match old_driver {
        None => (&NAMES[..], "run `pip install nvidia-cuda-nvrtc`".to_owned()),
        Some((major, minor)) => (
            &NAMES[1..],
            format!(
                "the driver is for CUDA {major}.{minor}, and cannot run the code of NVRTC {NEWEST}; install NVIDIA's \
                 driver 580 or newer, run `pip install nvidia-cuda-nvrtc-cu12`"
            ),
        ),
    };
    let missing = || Error::NoNvrtc(format!("{advice}, or set {VARIABLE} to the folder of {}", names[0]));
    if let Some(chosen) = variable(VARIABLE) {
        let mut inside = names.iter().chain(&NAMES).map(|name| chosen.join(name));
        let file = inside.find(|file| file.exists()).unwrap_or_else(|| chosen.clone());
        let refused = |cause| Error::NoNvrtc(format!("{VARIABLE} names {}: {cause}", file.display()));
        let nvrtc = Nvrtc::open(&file).map_err(refused)?;
        return if old_driver.is_some_and(|(major, _)| major < nvrtc.version.0) { Err(missing()) } else { Ok(nvrtc) };
    }
    let inside = |folder: PathBuf| names.iter().map(move |name| folder.join(name));
    let files = folders().into_iter().flat_map(inside).filter(|file| file.exists());
    files.chain(names.iter().map(PathBuf::from)).find_map(|file| Nvrtc::open(&file).ok()).ok_or_else(missing)
}

/// The host's offer, `make setup`'s folder, CUDA toolkits, then the Python environments in sight.
fn folders() -> Vec<PathBuf> {
    let executable = std::env::current_exe().unwrap_or_default();
    let in_wheels = |packages: PathBuf| IN_WHEELS.map(|folder| packages.join(folder));
    let checkouts = executable.ancestors().skip(1).take(4).chain(Path::new(env!("CARGO_MANIFEST_DIR")).parent());
    let toolkits = ["CUDA_HOME", "CUDA_PATH"].into_iter().filter_map(variable).chain(["/usr/local/cuda".into()]);
    let programs = std::env::var_os("PATH").unwrap_or_default();
    let prefixes = std::env::split_paths(&programs).filter_map(|folder| folder.parent().map(PathBuf::from));
    let prefixes = variable("VIRTUAL_ENV").into_iter().chain(prefixes.filter(|prefix| prefix.is_absolute()));
    let pythons = prefixes.flat_map(|prefix| entries(&prefix.join("lib"), "python3"));

    let mut folders: Vec<PathBuf> = OFFERED.get().cloned().into_iter().collect();
    // The wheel for CUDA 12 lies beside the offered one.
    folders
        .extend(OFFERED.get().and_then(|offered| offered.ancestors().nth(3)).map(|wheels| wheels.join(IN_WHEELS[1])));
    folders.extend(checkouts.flat_map(|checkout| in_wheels(checkout.join(".deps"))));
    folders.extend(toolkits.map(|toolkit| toolkit.join("lib64")));
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    folders.extend(packages.flat_map(in_wheels));
    folders
}

fn variable(name: &str) -> Option<PathBuf> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from)
}

fn entries(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let all = folder.read_dir().into_iter().flatten().flatten();
    all.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix)).map(|entry| entry.path()).collect()
}
