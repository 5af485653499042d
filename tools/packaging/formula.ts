// Prints the Homebrew formula for a release's archives: bun tools/packaging/formula.ts FOLDER REPOSITORY_URL

import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { description, license, version } from "../../package.json";
import { messageOf } from "../../src/util/errors.ts";
import { sha256 } from "../../src/util/hashes.ts";
import { toolArguments } from "../native/arguments.ts";
import { archiveStem } from "../release.ts";

/** The hash of an archive, which must still be the one that was recorded when it was packed. */
function checkedHash(path: string): string {
  const missing = [path, `${path}.sha256`].find((file) => !existsSync(file));
  if (missing)
    throw new Error(`There is no ${missing}. Put every platform's archive and checksum in the folder.`);
  const hash = sha256(readFileSync(path));
  if (!readFileSync(`${path}.sha256`, "utf8").startsWith(hash))
    throw new Error(`${path} does not match its .sha256. Fetch or pack it again.`);
  return hash;
}

/** `repository` is the page under which GitHub serves the release. */
export function formulaOf(folder: string, repository: string): string {
  const homepage = repository.replace(/(\.git)?\/*$/, "");
  // It goes between Ruby's quotes as it is.
  if (!/^https?:\/\/[\w.:/~-]+$/.test(homepage))
    throw new Error(
      `"${repository}" is not a repository's address. Write it as https://github.com/OWNER/NAME.`,
    );
  const source = (platform: string, indent: string): string => {
    const archive = `${archiveStem(platform)}.tar.gz`;
    const url = `${homepage}/releases/download/v${version}/${archive}`;
    return `url "${url}"\n${indent}sha256 "${checkedHash(join(folder, archive))}"`;
  };
  return `class Mlxfast < Formula
  desc "${description.replace(/^A (.)/, (_, first) => first.toUpperCase())}"
  homepage "${homepage}"
  ${source("darwin-arm64", "  ")}
  version "${version}"
  license "${license}"

  on_macos do
    depends_on arch: :arm64
    depends_on macos: :sonoma
  end

  on_linux do
    on_arm do
      ${source("linux-arm64", "      ")}
    end
    on_intel do
      ${source("linux-x64", "      ")}
    end
  end

  def install
    # The executables look for their libraries beside themselves.
    libexec.install "mlxfast", "mlxfast-swift", "bench-worker", *Dir["libmlxfast-*"]
    bin.install_symlink libexec/"mlxfast", libexec/"mlxfast-swift", libexec/"bench-worker"
    prefix.install "THIRD-PARTY-LICENSES"
    doc.install Dir["docs/*"]
    generate_completions_from_executable(bin/"mlxfast", "completion")
  end

  def caveats
    <<~EOS
      To run the server whenever you are logged in:
        mlxfast service install
    EOS
  end

  test do
    system bin/"mlxfast", "synth", "--no-drafters", "--output", testpath/"tiny"
    answer = shell_output("#{bin}/mlxfast generate --json --backend cpu -m #{testpath}/tiny -n 4 --temp 0 Hello </dev/null")
    assert_equal "length", JSON.parse(answer)["finish"]
  end
end
`;
}

if (import.meta.main) {
  const args = {
    folder: { type: "positional", required: true, description: "Name the folder that holds the archives" },
    repository: { type: "positional", required: true, description: "The repository's URL" },
  } as const;
  const { folder, repository } = await toolArguments(
    "Prints the formula for the archives in FOLDER.",
    args,
    1,
  );
  try {
    process.stdout.write(formulaOf(folder, repository));
  } catch (error) {
    process.stderr.write(`formula: ${messageOf(error)}\n`);
    process.exitCode = 1;
  }
}
