//! SIGINT, SIGTERM and SIGHUP, as the exit codes that they stand for.

use std::time::{Duration, Instant};

use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::terminal;

const EXIT_HANGUP: u8 = 129;
/// GNU `timeout` signals the process and then its group, which is one request to stop.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(250);

pub struct SignalListener {
    interrupt: Signal,
    terminate: Signal,
    /// `None` under `nohup`.
    hangup: Option<Signal>,
}

impl SignalListener {
    /// Also works in a background job, which a shell starts with SIGINT ignored.
    pub fn install_handlers() -> Self {
        let listen = |kind| signal(kind).expect("the runtime has a signal driver");
        let hangup = (!is_hangup_ignored()).then(|| listen(SignalKind::hangup()));
        Self { interrupt: listen(SignalKind::interrupt()), terminate: listen(SignalKind::terminate()), hangup }
    }

    /// Returns the signal's exit code.
    pub async fn wait_for_signal(&mut self) -> u8 {
        tokio::select! {
            _ = self.interrupt.recv() => 130,
            _ = self.terminate.recv() => 143,
            Some(()) = async { self.hangup.as_mut()?.recv().await } => EXIT_HANGUP,
        }
    }
}

fn is_hangup_ignored() -> bool {
    // SAFETY: zeroes are a valid `sigaction`, and with a null new action the call only writes to it.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &raw mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

/// The first signal cancels `stop_token`, and a later SIGINT or SIGTERM exits at once.
///
/// The receiver gets the first one's exit code.
pub fn cancel_on_signal(stop_token: CancellationToken) -> oneshot::Receiver<u8> {
    let (mut listener, (sender, receiver)) = (SignalListener::install_handlers(), oneshot::channel());
    tokio::spawn(async move {
        // The receiver may have been dropped.
        let _ = sender.send(listener.wait_for_signal().await);
        let stopped_at = Instant::now();
        stop_token.cancel();
        terminal::print_notice(
            "\nStopping once the requests in flight have finished. Ctrl-C again would leave\nthem in doubt.",
        );
        loop {
            let exit_code = listener.wait_for_signal().await;
            if exit_code != EXIT_HANGUP && stopped_at.elapsed() > DEBOUNCE_INTERVAL {
                std::process::exit(exit_code.into());
            }
        }
    });
    receiver
}
