use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::sync::OnceLock;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use hyper::body::Incoming;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use paceline_engine::Result;
use paceline_job::Problem;
use paceline_steps::http::{BrowserLogin, PendingLogin};
use serde_json::json;
use tokio::net::{TcpListener, TcpStream};

use crate::args::parse_assignment;
use crate::context::CommandContext;
use crate::exit_code::EXIT_SUCCESS;
use crate::{input, terminal};

#[derive(clap::Args)]
pub struct Args {
    job: PathBuf,
    /// Set one of the job's vars
    #[arg(long = "var", value_name = "NAME=VALUE", value_parser = parse_assignment)]
    vars: Vec<(String, String)>,
    /// Only print the address to open
    #[arg(long)]
    no_browser: bool,
}

pub async fn log_in(context: &CommandContext, args: &Args) -> Result<u8> {
    let job = input::read_job(&args.job)?;
    let _plan = context.engine.compile_job(&job, &job.resolve_vars(&args.vars)?).await?;
    let logins = BrowserLogin::list_logins();
    if logins.is_empty() {
        let problem = Problem::new(format!("{} has no `auth` with an `authorization_url`", job.file));
        return Err(problem.help("add the provider's authorization page to an auth of type oauth2").into());
    }
    for login in &logins {
        authorize_client(login, !args.no_browser).await?;
    }
    match context.prints_json {
        true => terminal::print_json(&json!({ "job": job.name, "logins": logins.len() })),
        false => terminal::print_line(format!("Logged in. The refresh token of {} is stored.", job.name)),
    }
    Ok(EXIT_SUCCESS)
}

async fn authorize_client(login: &BrowserLogin, opens_browser: bool) -> Result<(), Problem> {
    let to_problem = |error| Problem::new(format!("cannot listen on the port of `redirect_url`: {error}"));
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, login.get_redirect_port())).await.map_err(to_problem)?;
    let pending = login.start_login(listener.local_addr().map_err(to_problem)?.port());
    let url = pending.authorization_url.to_string();
    terminal::print_notice(format!("Open this address in a browser on this machine:\n{url}"));
    if opens_browser {
        // A text browser blocks its caller. On failure, the user has the printed address.
        std::thread::spawn(move || webbrowser::open(&url));
    }
    // Browsers open spare connections, which never carry a request.
    let mut connections = FuturesUnordered::new();
    loop {
        tokio::select! {
            accepted = listener.accept() => connections.push(serve_redirect(accepted.map_err(to_problem)?.0, &pending)),
            Some(Some(result)) = connections.next() => return result.map_err(Problem::new),
        }
    }
}

/// Returns the login's result if the connection carried its redirect.
async fn serve_redirect(socket: TcpStream, pending: &PendingLogin<'_>) -> Option<Result<(), String>> {
    let result = OnceLock::new();
    let respond = async |request: Request<Incoming>| {
        let (status, text) = match pending.complete_login(request.uri().query().unwrap_or_default()).await {
            None => (StatusCode::NOT_FOUND, "This is not the redirect that Paceline is waiting for."),
            Some(outcome) if result.get_or_init(|| outcome.clone()).is_ok() => {
                (StatusCode::OK, "Paceline is authorized. You can close this page.")
            }
            Some(_) => (StatusCode::BAD_REQUEST, "The login failed. The terminal shows the reason."),
        };
        Response::builder().status(status).header("content-type", "text/plain").body(text.to_owned())
    };
    let service = hyper::service::service_fn(&respond);
    let mut builder = hyper::server::conn::http1::Builder::new();
    let _browser_may_disconnect =
        builder.keep_alive(false).half_close(true).serve_connection(TokioIo::new(socket), service).await;
    result.get().cloned()
}
