//! The engine and the backend that a command works on: a state directory, or a stack.

use std::path::{Path, PathBuf};

use paceline_aws::{Aws, Stack};
use paceline_builtin::CommandLine;
use paceline_engine::{Engine, Kinds, Ports, Result, RunRecord, RunState};
use paceline_job::Problem;
use paceline_local::StateDirectory;
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;

use crate::args::CommonArgs;
use crate::terminal;

pub const DEFAULT_STATE_DIRECTORY: &str = ".paceline";

pub type RegisterKinds<'a> = &'a dyn Fn(Kinds) -> Kinds;

pub enum Backend {
    Local(StateDirectory),
    Stack(Stack),
}

pub struct CommandContext {
    pub engine: Engine,
    pub backend: Backend,
    pub aws: Aws,
    pub stop_token: CancellationToken,
    pub prints_json: bool,
    pub command_line: CommandLine,
    temporary_directory: Option<TempDir>,
}

fn get_state_path(common: &CommonArgs) -> PathBuf {
    common.state.clone().unwrap_or(DEFAULT_STATE_DIRECTORY.into())
}

impl CommandContext {
    pub async fn open(common: &CommonArgs, register_kinds: RegisterKinds<'_>) -> Result<Self> {
        let aws = Aws::new();
        if let Some(name) = &common.stack {
            let stack = Stack::find(&aws, name).await?;
            return Ok(Self::new(common, stack.create_ports(&aws), aws, Backend::Stack(stack), register_kinds));
        }
        let path = get_state_path(common);
        let (is_new, state) = (!StateDirectory::has_state(&path), StateDirectory::open(&path)?);
        if let Some(patterns) = state.find_missing_ignore_patterns().filter(|_| is_new) {
            let gitignore = path.join(".gitignore");
            terminal::print_notice(format!(
                "The state holds your rows. Add these to {}: {patterns}",
                gitignore.display()
            ));
        }
        Ok(Self::new(common, state.get_ports(), aws, Backend::Local(state), register_kinds))
    }

    /// For commands that work on existing runs, and therefore should create no state.
    pub async fn open_existing(common: &CommonArgs, register_kinds: RegisterKinds<'_>) -> Result<Self> {
        match common.stack.is_some() || StateDirectory::has_state(&get_state_path(common)) {
            true => Self::open(common, register_kinds).await,
            false => Self::open_temporary(common, register_kinds).await,
        }
    }

    /// State that is deleted afterwards, with the real secret store.
    pub async fn open_temporary(common: &CommonArgs, register_kinds: RegisterKinds<'_>) -> Result<Self> {
        let directory = tempfile::tempdir()
            .map_err(|error| Problem::new(format!("cannot create a temporary directory: {error}")))?;
        let (aws, state) = (Aws::new(), StateDirectory::open(directory.path())?);
        // A source may rotate a refresh token, which must outlive the command.
        let secret_store = match &common.stack {
            Some(name) => Stack::find(&aws, name).await?.create_ports(&aws).secret_store,
            None => paceline_local::create_secret_store(&get_state_path(common)),
        };
        let context =
            Self::new(common, Ports { secret_store, ..state.get_ports() }, aws, Backend::Local(state), register_kinds);
        Ok(Self { temporary_directory: Some(directory), ..context })
    }

    /// Like [`Self::open_temporary`], and compares its runs with the stored ones.
    pub async fn open_for_dry_run(common: &CommonArgs, register_kinds: RegisterKinds<'_>) -> Result<Self> {
        let (context, path) = (Self::open_temporary(common, register_kinds).await?, get_state_path(common));
        let ports = match &common.stack {
            Some(name) => Some(Stack::find(&context.aws, name).await?.create_ports(&context.aws)),
            None => StateDirectory::has_state(&path)
                .then(|| StateDirectory::open(&path))
                .transpose()?
                .map(|state| state.get_ports()),
        };
        Ok(Self { engine: context.engine.with_history_from(ports.as_ref()), ..context })
    }

    fn new(common: &CommonArgs, ports: Ports, aws: Aws, backend: Backend, register_kinds: RegisterKinds<'_>) -> Self {
        let stop_token = match &backend {
            Backend::Local(state) => state.reserve.disk_full.child_token(),
            Backend::Stack(_) => CancellationToken::new(),
        };
        let command_line = match &common.stack {
            Some(name) => CommandLine::for_stack(name),
            None => CommandLine {
                backend_flags: common
                    .state
                    .as_ref()
                    .map_or_default(|path| format!(" --state {}", quote_for_shell(path))),
            },
        };
        let engine = paceline_builtin::create_engine(ports, &aws, command_line.clone(), register_kinds)
            .with_descriptor_limit(paceline_builtin::get_descriptor_limit(true));
        let engine = match &backend {
            Backend::Local(state) => engine.with_abandonment_probe(state.create_abandonment_probe()),
            Backend::Stack(_) => engine,
        };
        let engine = engine.with_stop_token(stop_token.clone());
        Self { engine, backend, aws, stop_token, prints_json: common.json, command_line, temporary_directory: None }
    }

    /// Like [`Self::find_run_including_deleting`], and refuses a run that is partly deleted.
    pub async fn find_run(&self, name: &str) -> Result<RunRecord> {
        let run = self.find_run_including_deleting(name).await?;
        if run.get_state() == RunState::Deleting {
            let help = format!("delete the rest with `{}`", self.format_command("delete", &run.id));
            return Err(Problem::new(format!("run {} is partly deleted", run.id)).help(help).into());
        }
        Ok(run)
    }

    /// The run whose id is `name`, or the only one whose id starts with it, or the newest for `last`.
    pub async fn find_run_including_deleting(&self, name: &str) -> Result<RunRecord> {
        if let Ok(run_id) = name.parse()
            && let Some(run) = self.engine.find_run(run_id).await?
        {
            return Ok(run);
        }
        let is_match = |run: &RunRecord| name == "last" || !name.is_empty() && run.id.starts_with(name);
        let mut matches = self.engine.list_runs().await?.into_iter().filter(is_match);
        let help = match self.temporary_directory {
            Some(_) => "no runs are stored here; give their location with --state DIR or --stack NAME".to_owned(),
            None => format!("`{}` shows the runs", self.command_line.format_arguments("list")),
        };
        match (matches.next(), matches.next()) {
            (Some(first), Some(second)) if name != "last" => {
                Err(Problem::new(format!("`{name}` could be run {} or {}", first.id, second.id)).help(help).into())
            }
            (Some(run), _) => Ok(run),
            (None, _) => Err(Problem::new(format!("there is no run `{name}`")).help(help).into()),
        }
    }

    /// The command line that applies `subcommand` to `argument` on this backend.
    pub fn format_command(&self, subcommand: &str, argument: &str) -> String {
        self.command_line.format_arguments(format_args!("{subcommand} {argument}"))
    }

    /// Whether the run is active, but no process executes it.
    pub fn is_interrupted(&self, run: &RunRecord) -> bool {
        run.is_active() && matches!(&self.backend, Backend::Local(state) if !state.is_run_locked(run.id))
    }

    pub fn require_stack(&self, subcommand: &str) -> Result<&Stack, Problem> {
        match &self.backend {
            Backend::Stack(stack) => Ok(stack),
            Backend::Local(_) => {
                Err(Problem::new(format!("`{subcommand}` works on a deployed stack")).help("add --stack NAME"))
            }
        }
    }
}

pub fn quote_for_shell(path: &Path) -> String {
    let text = path.display().to_string();
    match text.chars().all(|c| c.is_alphanumeric() || "./_-".contains(c)) {
        true => text,
        false => format!("'{}'", text.replace('\'', "'\\''")),
    }
}
